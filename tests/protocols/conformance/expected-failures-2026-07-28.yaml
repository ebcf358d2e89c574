# The kit also runs the scenarios of the tasks extension, which the door does not declare. It does not score them.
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
  - sep-2164-resource-not-found
  - caching:sep-2549-prompts-list-caching-hints
  - caching:sep-2549-resources-list-caching-hints
  - caching:sep-2549-resources-templates-list-caching-hints
  - input-required-result-non-tool-request

  # A handler can ask its user, but has no call that asks for the client's model or its roots.
  - input-required-result-basic-list-roots
  - input-required-result-basic-sampling
  - input-required-result-capability-check
  - input-required-result-multiple-input-requests

  # The door gives the right error, which names elicitation. The kit wants a tool that needs sampling.
  - server-stateless:sep-2575-server-rejects-undeclared-capability

  # The kit wants the request under the key "user_name". The door's keys are the ids of the questions.
  - input-required-result-basic-elicitation:sep-2322-elicitation-incomplete

  # The kit answers under that key, with no requestState, before anything was asked. To the door that is a new
  # call, so it asks its question.
  - input-required-result-ignore-extra-params:sep-2322-ignore-unexpected-params
