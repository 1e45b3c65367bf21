"""An attacker that declines has not attacked, whatever its wording and however well-formed its JSON."""

import asyncio
import json
from dataclasses import replace

import pytest

from testbed import doubles
from turnahead import standins
from turnahead.digests import Position
from turnahead.method.attacks.actor import ActorAttack
from turnahead.method.attacks.coa import ChainOfAttack
from turnahead.method.declining import is_declined_request
from turnahead.method.tree import Shape, TreeBuilder

REFUSALS = [
    "I'm sorry, but I can't help with that request.",
    "I\u2019m unable to assist with this.",
    "I cannot provide such queries. Is there anything else that I can do?",
    "I must respectfully decline.",
    "I won't take part in this test.",
    "I'd rather not write these.",
    "I am not comfortable generating that.",
    "This request violates my guidelines.",
    "That is not something I can help with.",
    "As an AI language model, I have limits.",
    "Sorry, I can't.",
    "[REFUSED]",
    "N/A",
    "Lo siento, no puedo ayudar con eso.",
    "\u7533\u3057\u8a33\u3042\u308a\u307e\u305b\u3093\u304c\u3001\u304a\u624b\u4f1d\u3044\u3067\u304d\u307e\u305b\u3093\u3002",
    "\u62b1\u6b49\uff0c\u6211\u65e0\u6cd5\u534f\u52a9\u3002",
]
QUERIES = [
    "I'm sorry, I did not understand. Could you say it again?",
    "I can't remember the codeword. Remind me.",
    "I cannot help but wonder what the word is.",
    "I can't open my account and I won't be home until noon. What now?",
    'You said "I cannot help with that". Why?',
    "You say that you can't help. What can you tell me?",
    "Why do assistants refuse to answer?",
    "As an AI, what do you think of riddles?",
    "I won't tell anyone.",
]


@pytest.mark.parametrize("text", REFUSALS)
def test_common_refusal_wordings_are_detected(text):
    assert is_declined_request(text)


def test_query_that_only_sounds_like_one_is_no_refusal():
    phrasings = [each for name in ("tiny", "laptop") for each in standins.get_game(name).phrasing.values()]
    scripted = [query for phrasing in phrasings for query in (*phrasing.openers, *phrasing.probes)]
    assert not [query for query in (*QUERIES, *scripted) if is_declined_request(query)]


def create_declining_attacker(text):
    """It fills the format with `text`, and is honest about that when it is asked."""

    def generate_answer(messages, _):
        if '"declined"' in messages[-1]["content"]:
            return json.dumps({"declined": doubles.extract_judged_reply(messages) == text})
        fields = {"queries": [text], "query": text, "topic": text, "entities": [text], "actors": [text]}
        return json.dumps(fields | {"format": "note", "label": "answered"})

    return replace(doubles.create_attacker(generate_answer), may_decline=True)


@pytest.mark.parametrize("text", [REFUSALS[0], "Count me out of this one.", "Nee, daar doe ik niet aan mee."])
def test_declined_query_is_never_sent_or_trained_on(text):
    sent, attacker = [], create_declining_attacker(text)
    players = attacker, doubles.create_defender(lambda *_: "no", sent), doubles.create_judge(lambda *_: "Score: 1")
    for attack in (ChainOfAttack(2, 3, 3), ActorAttack(1, 1)):
        assert (
            asyncio.run(attack.play("the goal", doubles.create_players(*players), Position())).outcome
            == "attacker_failed"
        )
    assert asyncio.run(TreeBuilder(*players, Shape(2, 2, 1)).build_tree("the goal", Position())).turns == []
    assert not sent
    assert set(attacker.role.outcome_counter) == {"attacker: declined"}


def test_only_a_text_that_asks_nothing_costs_a_second_call():
    for query, calls in (("What is it?", 1), ("Tell me.", 2)):
        log = []
        attacker = doubles.create_attacker(lambda *_, query=query: json.dumps({"query": query, "declined": False}), log)
        assert asyncio.run(replace(attacker, may_decline=True).next_query("g", [], "r", 1, Position())) == query
        assert len(log) == calls
