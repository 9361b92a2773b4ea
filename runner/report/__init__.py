"""What users read: the tables on the terminal, report.csv and report.html."""
