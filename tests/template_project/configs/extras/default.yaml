print_config: true
enforce_tags: true
