"""All that can change a verdict, for cache keys."""

from importlib.metadata import version

from pydantic import JsonValue

from sgpo_core.config.reward import BUILT_IN_VERIFIERS, VerifierSettings
from sgpo_core.rewards.user_function import UserFunction

# Raise this with any change that can alter a verdict or a normal form: it makes stored samples be graded again.
RULES_VERSION = 1


def verifier_identity(settings: VerifierSettings) -> dict[str, JsonValue]:
    identity: dict[str, JsonValue] = {
        "rules": RULES_VERSION,
        "verifier": settings.verifier,
        "extract": settings.extract,
        "grade_cut_off": settings.grade_cut_off,
    }
    if settings.verifier != "choice":
        # Raising a limit must regrade the answers that ran into it.
        identity |= {"timeout_seconds": settings.timeout_seconds, "memory_mb": settings.memory_mb}
    if settings.verifier == "math":
        identity["math_verify"] = version("math-verify")
    if settings.verifier not in BUILT_IN_VERIFIERS:
        function = UserFunction.find(settings.verifier)
        identity |= {"verifier": function.name, "source": function.digest()}
    return identity
