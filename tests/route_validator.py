"""Judges the paths of `covey lab route`. It shares no code with the routers or the engine."""

import itertools


def faults(rows, results):
    paths = [[tuple(place) for place in path] for path in results["paths"]]
    found, reached = set(), 0
    for path, goals in zip(paths, results["goals"], strict=True):
        for row, column in path:
            inside = 0 <= row < len(rows) and 0 <= column < len(rows[0])
            if not inside or rows[row][column] != ".":
                found.add("wall")
        waiting = [tuple(goal) for goal in goals]
        for before, after in itertools.pairwise(path):
            if abs(before[0] - after[0]) + abs(before[1] - after[1]) > 1:
                found.add("jump")
            if waiting and after == waiting[0]:
                reached += 1
                waiting.pop(0)
    moments = list(zip(*paths, strict=True))
    if any(len(set(moment)) < len(moment) for moment in moments):
        found.add("collision")
    for before, after in itertools.pairwise(moments):
        moves = {(start, end) for start, end in zip(before, after, strict=True) if start != end}
        if any((end, start) in moves for start, end in moves):
            found.add("swap")
    if reached != results["goals_reached"]:
        found.add("count")
    return found
