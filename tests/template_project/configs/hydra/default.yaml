defaults:
  - override hydra_logging: colorlog
  - override job_logging: colorlog

run:
  dir: ${paths.log_dir}/${task_name}/${now:%Y%m%d-%H%M%S}
sweep:
  dir: ${paths.log_dir}/${task_name}/sweeps/${now:%Y%m%d-%H%M%S}
  subdir: ${hydra.job.num}
job:
  name: rings
job_logging:
  handlers:
    file:
      filename: ${hydra.runtime.output_dir}/${task_name}.log
