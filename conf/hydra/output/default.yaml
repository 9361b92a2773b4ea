# @package hydra
# The files under conf/hydra/ replace Hydra's own, so they also hold for another primary config.
run:
  dir: ${run_directory:}
sweep:
  dir: ${output_root}
  subdir: ${run_directory:name}
