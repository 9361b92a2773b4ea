# Leaves every module float.
global_config: null
