"""What an exporter must do, and the check that every exported file passes."""
