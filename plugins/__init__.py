"""Everything that has alternatives. Installed as `runner_plugins`."""

import runner  # noqa: F401  It turns usage reports off before a plugin imports onnxruntime.
