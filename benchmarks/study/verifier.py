import re


def last_number(completion, gold):
    numbers = re.findall(r"\d+", completion)
    return bool(numbers) and int(numbers[-1]) == int(gold)
