"""Run a user's LightningModule unchanged. Importing these modules imports Lightning."""
