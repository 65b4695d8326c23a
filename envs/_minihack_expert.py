"""An expert for MiniHack's levels that knows only what the player has been shown."""

import heapq
from collections.abc import Iterable

Cell = tuple[int, int]  # column and row
MOVES = {  # in the order of the game's actions
    "north": (0, -1),
    "east": (1, 0),
    "south": (0, 1),
    "west": (-1, 0),
    "northeast": (1, -1),
    "southeast": (1, 1),
    "southwest": (-1, 1),
    "northwest": (-1, -1),
}
_GROUND = ".<>('@"


class Expert:
    """Follows one episode. Asking twice about the same map gives the same advice."""

    def __init__(self) -> None:
        self._map: dict[Cell, str] = {}
        self._visited: set[Cell] = set()
        self._dry: set[Cell] = set()  # all that it has ever seen as ground
        self._failed: set[tuple[Cell, str]] = set()  # where a move did nothing: a boulder can hide another

    def note_failure(self, here: Cell, move: str) -> None:
        self._failed.add((here, move))

    def advise(self, seen: dict[Cell, str], here: Cell, has_key: bool) -> str | None:
        underfoot = self._map.get(here, ".")  # the player's sign hides it
        self._map = seen | {here: underfoot if underfoot in "('" else "."}
        self._visited.add(here)
        self._dry.update(cell for cell, sign in self._map.items() if sign in _GROUND)
        river = {column for column, _ in self._find("}")}
        for boulder in self._find("`"):
            if boulder[0] in river and boulder not in self._dry:
                self._map[boulder] = "|"  # it began on the water, so whoever pushes it falls in
        routes = self._routes(here, _GROUND)

        def towards(cells: Iterable[Cell]) -> str | None:
            wanted = set(cells) - {here}
            return next((move for cell, move in routes.items() if cell in wanted), None)

        if move := towards(self._find(">")):
            return move
        if has_key:
            by_door = [cell for door in self._find("+") for cell in around(door) if _straight(cell, door)]
            move = "apply" if here in by_door else towards(by_door)
        else:
            move = "pickup" if underfoot == "(" else towards(self._find("("))
        move = move or self._cross(here)
        felt = {cell for visited in self._visited for cell in around(visited)}  # what is blank here is rock
        frontier = (cell for cell in routes if any(c not in self._map and c not in felt for c in around(cell)))
        return move or towards(frontier) or towards(set(routes) - self._visited)

    def _find(self, sign: str) -> list[Cell]:
        return [cell for cell, there in self._map.items() if there == sign]

    def _routes(self, start: Cell, passable: str) -> dict[Cell, str]:
        """The first move of a shortest walk to each cell that can be reached, the nearest first."""
        routes, queue = {start: ""}, [start]
        for cell in queue:
            for move, to in zip(MOVES, around(cell), strict=True):
                slanted_door = "'" in (self._map[cell], self._map.get(to)) and not _straight(cell, to)
                if to not in routes and self._map.get(to, "?") in passable and not slanted_door:
                    routes[to] = routes[cell] or move
                    queue.append(to)
        return routes

    def _cross(self, here: Cell) -> str | None:
        """The next move in bridging a river to the east, if one is in the way."""
        bank = self._routes(here, _GROUND + "`")  # a boulder on its way over the bridge does not shorten it
        front = max(column for column, _ in bank)
        gaps = [c for c in self._find("}") if c[0] == front + 1 and any(cell in bank for cell in around(c))]
        if not gaps:
            return None
        in_line = [(column, row) for column, row in gaps if (column - 1, row) in bank]  # a bend may stop the next one
        return self._push(here, in_line) or self._push(here, gaps)

    def _push(self, here: Cell, gaps: list[Cell]) -> str | None:
        """The first move of the shortest way to push any one boulder into one of the gaps, by A*."""
        ground = {cell for cell, sign in self._map.items() if sign in _GROUND}
        to_gap = _pushes(gaps, ground | set(self._find("`")))
        # An entry: the least total cost, minus the cost so far, the player, the boulder, its origin, the first move.
        queue = [(0, 0, here, boulder, boulder, "") for boulder in sorted(self._find("`")) if boulder in to_gap]
        done = set()
        while queue:
            _, cost, player, boulder, origin, first = heapq.heappop(queue)
            if boulder in gaps:
                return first
            if (player, boulder, origin) in done:
                continue
            done.add((player, boulder, origin))
            for move, (right, down) in MOVES.items():
                to = (player[0] + right, player[1] + down)
                rolled = (to[0] + right, to[1] + down) if to == boulder else boulder
                fits = (to in ground or to == origin) and (rolled in ground or rolled == origin or rolled in gaps)
                if fits and rolled in to_gap and not (to == boulder and (player, move) in self._failed):
                    least = 1 - cost + _distance(to, rolled) - 1 + to_gap[rolled]
                    heapq.heappush(queue, (least, cost - 1, to, rolled, origin, first or move))
        return None


def _pushes(gaps: list[Cell], ground: set[Cell]) -> dict[Cell, int]:
    """The fewest pushes from each cell into a gap, if the player could always get behind the boulder."""
    pushes, queue = dict.fromkeys(gaps, 0), list(gaps)
    for cell in queue:
        for right, down in MOVES.values():
            boulder, player = (cell[0] + right, cell[1] + down), (cell[0] + 2 * right, cell[1] + 2 * down)
            if boulder not in pushes and boulder in ground and player in ground:
                pushes[boulder] = pushes[cell] + 1
                queue.append(boulder)
    return pushes


def around(cell: Cell) -> list[Cell]:
    return [(cell[0] + right, cell[1] + down) for right, down in MOVES.values()]


def _straight(one: Cell, other: Cell) -> bool:
    return one[0] == other[0] or one[1] == other[1]


def _distance(one: Cell, other: Cell) -> int:
    return max(abs(one[0] - other[0]), abs(one[1] - other[1]))
