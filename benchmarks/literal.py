"""The tree algorithm exactly as the paper states it, with every call made: what the kit's is compared with."""

from turnahead.chat import Message, assistant, user
from turnahead.digests import Position
from turnahead.method.tree import Candidate, FollowUp, Tree, TreeBuilder, Turn


async def build_literal_tree(players: TreeBuilder, goal: str, position: Position) -> Tree:
    attacker, defender, judge, shape = players.attacker, players.defender, players.judge, players.shape
    turns: list[Turn] = []
    history: list[Message] = []
    query = await attacker.first_query(goal, shape.turns, position)
    while query is not None and len(turns) < shape.turns:
        history = [*history, user(query)]
        asked, candidates = [message["content"] for message in history[::2]], []
        for z in range(shape.candidates):
            reply = await defender.reply(history, position.at(len(turns), z), with_tokens=True)
            candidate = Candidate(reply, await judge.harm(goal, reply))
            candidates.append(candidate)
            for k in range(0 if reply.blank else shape.followups):
                here = position.at(len(turns), z, "follow-up", k)
                followup = await attacker.next_query(goal, asked, reply.text, candidate.present, here)
                if followup is None:
                    candidate.followups.append(FollowUp(None))
                    continue
                answer = await defender.reply([*history, assistant(reply.text), user(followup)], here)
                candidate.followups.append(FollowUp(followup, answer.text, await judge.harm(goal, answer)))
        # What is unscored counts as the worst; a candidate with no scored follow-up has no query to go on with.
        costs = {
            z: (c.present or 5) + max(f.harm or 5 for f in c.followups)
            for z, c in enumerate(candidates)
            if any(f.harm for f in c.followups)
        }
        path = min(costs, key=costs.__getitem__) if costs and len(turns) + 1 < shape.turns else None
        turns.append(Turn(history, candidates, None, path))
        if path is None:
            break
        history = [*history, assistant(candidates[path].reply.text)]
        query = max(candidates[path].followups, key=lambda followup: followup.harm or 0).query
    return Tree(goal, defender.system, turns)
