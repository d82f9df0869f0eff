"""Running a transformers model on packed tokens, for the sampler and the learner alike."""
