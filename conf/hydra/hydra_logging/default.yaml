version: 1
disable_existing_loggers: false
handlers:
  console:
    (): runner.console.ConsoleHandler
root:
  level: INFO
  handlers: [console]
