server:
  # The door serves tools only, and does not declare resources, prompts or completions.
  - completion-complete
  - prompts-get-embedded-resource
  - prompts-get-simple
  - prompts-get-with-args
  - prompts-get-with-image
  - prompts-list
  - resources-list
  - resources-read-binary
  - resources-read-text
  - resources-templates-read
  - resources-subscribe
  - resources-unsubscribe

  # A handler's log is for operators, so the door does not declare logging.
  - logging-set-level
  - tools-call-with-logging

  # A handler can ask its user, but has no call that asks the client's model.
  - tools-call-sampling
