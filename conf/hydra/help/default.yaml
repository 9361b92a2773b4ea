app_name: runner
header: "Shrink Runner: train, compress, export and measure a PyTorch model."
footer: "Use --cfg job to see every key, and --hydra-help for Hydra's own flags."
template: |
  ${hydra.help.header}

  == Examples ==
  runner                                    train on digits, quantize to int8, export, measure
  runner data=fashion_mnist model=cnn optimization=int4 trainer.max_epochs=5
  runner task=plan optimization=int4        what would happen to each module
  runner optimization=int4 +optimization.module_name_configs.head.quantize.bits=8
  runner optimization=auto optimization.max_drop=0.005
  runner optimization=fast optimization.min_speedup=2
  runner -m optimization=int8,int4,palette4,prune seed=0,1,2
  runner --config-dir my_conf model=mine data=npz data.path=d.npz weights=w.pt trainer.max_epochs=0

  == Tasks ==
  task=train (the default), plan, eval, predict, generate, export, benchmark, report

  == Config groups ==
  $APP_CONFIG_GROUPS
  ${hydra.help.footer}
