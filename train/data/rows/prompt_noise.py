import os
import re
from collections import defaultdict
from dataclasses import replace

from mindling.text import WORD

PIECE = re.compile(rf"\s*(?:{WORD.pattern})")
K = eval(os.environ.get("K", "{}"))


def with_noise(chats, amount, random):
    def pieces(t):
        return PIECE.findall(" " + t)

    qs = [pieces(c.messages[-2].content) for c in chats]
    strays = [w for q in qs for w in q]
    same = defaultdict(list)
    for c, q in zip(chats, qs):
        same[c.messages[-1].content].append(q)
    out = []
    for c, q in zip(chats, qs):
        if random.rand() < K.get("clean", 0.15):
            out.append(c)
            continue
        a = c.messages[-1].content
        if random.rand() < K.get("cross", 0):
            o = same[a][random.randint(len(same[a]))]
            q = q[: random.randint(len(q) // 3, len(q) + 1)] + o[random.randint(0, 2 * len(o) // 3 + 1) :]
        aw = pieces(a)
        new = []
        for w in q:
            if random.rand() < K.get("ins", amount):
                new.append(strays[random.randint(len(strays))])
            if random.rand() < K.get("ans", 0):
                new.append(aw[random.randint(len(aw))].lower())
            if random.rand() < K.get("junk", 0):
                x, y = strays[random.randint(len(strays))], strays[random.randint(len(strays))].strip()
                new.append(x[:3] + y[-3:].lower())
            if random.rand() < K.get("typo", 0) and len(w) > 4:
                w = w[: len(w) - random.randint(3)] + ["", "s", "ed", "ing"][random.randint(4)]
            if random.rand() >= K.get("drop", amount):
                new.append(w)
        if new and random.rand() < K.get("rot", 0):
            k = random.randint(len(new))
            new = new[k:] + new[:k]
        t = "".join(new).strip() or c.messages[-2].content
        r = random.rand()
        t = t.lower() if r < K.get("case", 0.3) else t[0].upper() + t[1:] if r < 2 * K.get("case", 0.3) else t
        out.append(replace(c, messages=(*c.messages[:-2], replace(c.messages[-2], content=t), c.messages[-1])))
    return out
