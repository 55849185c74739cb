"""What users call: the API, the pytest plugin, the command and the start-up hook."""
