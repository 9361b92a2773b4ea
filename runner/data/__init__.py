"""What a data source must do, and loaders that can resume. File formats are in `plugins/data`."""
