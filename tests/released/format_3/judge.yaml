prompt: Did it answer? {generation}
prompt_contextual: Did it answer? {generation}
