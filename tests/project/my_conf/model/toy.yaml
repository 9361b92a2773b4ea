_target_: toy.network
