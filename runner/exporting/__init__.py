"""What an exporter must do, and the steps and the check that all exporters share."""

# Exporters that were written against the first release import these from here.
from runner.exporting.contract import Exporter, ExportReport, Session

__all__ = ["ExportReport", "Exporter", "Session"]
