"""The sampler and the learner behind one protocol: in this process, or as Ray actors in ray/."""
