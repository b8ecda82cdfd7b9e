"""What the model is told before its first turn."""

SYSTEM_PROMPTS = {
    "plain": (
        "Other solvers have tried the user's problem. You may look at their solutions, one at a time, with "
        "explore. When you are ready, give your final answer with submit."
    ),
    "checking": (
        "Other solvers have tried the user's problem. You may look at their solutions, one at a time, with "
        "explore. Many are wrong, and several can share one mistake, so neither the first answer nor the "
        "commonest proves anything. Check each one:\n"
        "- Put its answer back into the problem, and see whether every condition holds.\n"
        "- Redo its arithmetic, and look for a number that it misread or left out.\n"
        "- Estimate the answer's size, sign and unit.\n"
        "- Where two disagree, find the first step at which they part, and settle that step.\n"
        "Once an answer passes, or you can mend one, give your final answer with submit."
    ),
}

PRICE_OPENING = "\n\nA right answer earns "
PRICE_MIDDLE = ". Each explore costs "


def price_statement(correct: float, per_explore: float, per_usd: float) -> str:
    spent = f", plus {per_usd:g} for each dollar that its solution cost" if per_usd else ""
    return f"{PRICE_OPENING}{correct:g}{PRICE_MIDDLE}{per_explore:g}{spent}."
