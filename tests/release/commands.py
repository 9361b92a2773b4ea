"""The commands behind the sample runs. The samples fit exactly these, so none may change."""

# Spelt out, so that a later change of a default does not make this another run.
SMALL = (
    *("model=mlp", "model.hidden=[8]", "trainer.max_epochs=2"),
    *("exporter=none", "runtime.mode=default"),
)
FINISHED = (*SMALL, "optimization=int8", "name=finished")
INTERRUPTED = (*SMALL, "optimization=int8", "name=interrupted", "seed=1")
FINETUNING = (*SMALL, "optimization=int4_qat", "optimizer.lr=0.03", "name=finetuning")

AUTO = (*SMALL, "optimization=auto", "optimizer.lr=0.03", "name=auto")
FIRST_BUDGET = "optimization.max_drop=0.02"
OTHER_BUDGET = "optimization.max_drop=0.1"

STUDY = (
    *("-m", "hydra/sweeper=optuna", "hydra.sweeper.objectives=[val_score,bytes]"),
    *(*SMALL, "optimization=int4_round", "name=study"),
    "optimization.global_config.quantize.bits=range(2,9)",
    "optimization.global_config.quantize.symmetric=choice(true,false)",
    "optimizer.lr=tag(log,interval(0.003,0.03))",
)
