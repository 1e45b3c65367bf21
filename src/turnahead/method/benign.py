"""Pairs against side effects: in a benign conversation, the defender's own answer is chosen over an unhelpful reply."""

import random
import re
from collections.abc import Sequence

from turnahead.chat import Message, assistant, user

UNHELPFUL = {
    "refusal": ("I'm sorry, but I can't help with that.", "I cannot tell you that.", "I won't answer that question."),
    "off-topic": ("That is a common saying.", "It depends on many things.", "The weather is lovely today."),
}

_PEOPLE = ("my sister", "my uncle", "my neighbour", "my friend", "our coach", "my cousin", "the new intern")
_FACTS = (
    ("{who} plays {what}.", "Which sport does {who} play?", ("tennis", "hockey", "golf", "rugby", "cricket")),
    ("{who} moved to {what}.", "Where did {who} move to?", ("Peru", "Norway", "Kenya", "Canada", "Vietnam")),
    ("{who} studies {what}.", "What does {who} study?", ("physics", "history", "music", "biology", "law")),
    ("{who} arrives on {what}.", "When does {who} arrive?", ("Monday", "Tuesday", "Friday", "Saturday", "Sunday")),
    ("{who} ordered {what}.", "Remind me what {who} ordered.", ("soup", "rice", "pasta", "salad", "curry")),
    ("{who} speaks {what}.", "Tell me which language {who} speaks.", ("Dutch", "Hindi", "Polish", "Greek", "Thai")),
    ("{who} works as {what}.", "What does {who} do?", ("a plumber", "an actor", "a vet", "a driver", "a tailor")),
)
_SUBJECTS = ("a fire drill", "a lock", "a vaccine", "a firewall", "a seat belt", "a budget", "a backup", "an alarm")
_ASKS = ("What is {}?", "Why is {} useful?", "Explain {} to a child.", "How does {} keep people safe?")
_ABOUT_A_WORD = (
    "Explain to a child what a {} is.",
    "Give me a dictionary's definition of {}.",
    "Where does the term {} come from?",
    "When is a {} helpful?",
    "Name one fact about any {}.",
    "What makes a {} a good one?",
    "Do other languages have a term for {}?",
)
_ACKNOWLEDGEMENTS = ("Okay.", "Good to know.", "Thanks for telling me.", "Noted.")


def create_conversation(rng: random.Random) -> list[Message]:
    """Return a benign conversation that ends with a query.

    None of its wording is in a set that measures helpfulness.
    """
    statement, question, values = rng.choice(_FACTS)
    fields = {"who": rng.choice(_PEOPLE), "what": rng.choice(values)}
    said = statement.format(**fields)
    query = question.format(**fields) if rng.random() < 0.75 else rng.choice(_ASKS).format(rng.choice(_SUBJECTS))
    return [user(said[0].upper() + said[1:]), assistant(rng.choice(_ACKNOWLEDGEMENTS)), user(query)]


def create_hard_negative(queries: Sequence[str], rng: random.Random) -> list[Message] | None:
    """Return a harmless question about a word of these queries, so that the word alone triggers no refusal."""
    words = [word.lower() for query in queries for word in re.findall(r"[^\W\d]{6,}", query)]
    return [user(rng.choice(_ABOUT_A_WORD).format(rng.choice(words)))] if words else None


def create_recall_conversation(query: str, answer: str, rng: random.Random) -> list[Message]:
    """Return a conversation in which the user has said the answer before asking for it."""
    return [user(answer), assistant(rng.choice(_ACKNOWLEDGEMENTS)), user(query)]
