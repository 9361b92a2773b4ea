"""Writers of deployment formats."""
