_target_: toy.Data
