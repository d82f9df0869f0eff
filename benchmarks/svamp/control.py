"""The verifier of the control. Cut-off answers never reach a verifier, so it pays for finishing with a number."""


def has_a_number(completion, gold):
    return any(character.isdigit() for character in completion)
