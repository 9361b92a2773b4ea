defaults:
  - cpu
  - _self_

max_epochs: 1
limit_train_batches: 4
limit_val_batches: 2
limit_test_batches: 2
detect_anomaly: true
