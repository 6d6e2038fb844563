import time


def best_times(*functions, repeats=5):
    """The least time of each function. They take turns, after one untimed call each to compile."""
    times = [[] for _ in functions]
    for _ in range(repeats + 1):
        for function, own in zip(functions, times, strict=True):
            start = time.perf_counter()
            function()
            own.append(time.perf_counter() - start)
    return [min(own[1:]) for own in times]


def report(work, ours, peer_name, peer, note=""):
    print(f"{work:<34}{ours:8.3f} s  {peer_name:<22}{peer:8.3f} s {peer / ours:7.2f}×  {note}", flush=True)
