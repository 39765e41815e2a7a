"""A browser's tab, used as a person would use it: with real keys, a mouse or a finger."""

import json

_PATIENCE = 120  # seconds, after which a browser counts as hung
# WebDriver's codes for the keys that type no character.
TAB = "\ue004"
ENTER = "\ue007"
SHIFT = "\ue008"
ESCAPE = "\ue00c"
END = "\ue010"
HOME = "\ue011"
LEFT = "\ue012"
UP = "\ue013"
RIGHT = "\ue014"
DOWN = "\ue015"


class Tab:
    """A tab in a WebDriver BiDi session. A place is a pair of x and y in the window."""

    def __init__(self, connection, capabilities):
        self._connection = connection
        self._calls = 0
        self._events = []
        self._width = None
        session = self.call("session.new", capabilities={"alwaysMatch": capabilities})
        self.browser = session["capabilities"]["browserName"]
        # A new tab, since Firefox's first never gets the focus.
        self.context = self.call("browsingContext.create", type="tab")["context"]
        self.call("session.subscribe", events=["log.entryAdded", "network.beforeRequestSent"])

    def call(self, method, **params):
        """Send a command, and return its result. Events that arrive meanwhile are kept."""
        self._calls += 1
        self._connection.send(json.dumps({"id": self._calls, "method": method, "params": params}))
        while (message := json.loads(self._connection.recv(_PATIENCE))).get("id") != self._calls:
            self._events.append(message)
        assert message["type"] == "success", message
        return message["result"]

    # Pages

    def open(self, path, width=1280, fragment=""):
        """Load a file anew, also if it is the one that is open."""
        if width != self._width:
            self.call("browsingContext.setViewport", context=self.context, viewport={"width": width, "height": 700})
            self._width = width
        self._events.clear()
        address = f"{path.absolute().as_uri()}?{self._calls}{fragment}"
        self.call("browsingContext.navigate", context=self.context, url=address, wait="complete")

    def reload(self):
        self.call("browsingContext.reload", context=self.context, wait="complete")

    def assert_sound(self):
        """The page has raised no error, asked for nothing but itself, shows no broken value, and fits the window."""
        markup = "document.querySelector('main').innerHTML.replace(/base64,[^\"]*/g, '')"  # which may spell anything
        assert self.run(f"{markup}.match(/(NaN|undefined|Infinity)[^<]*/)") is None
        assert self.run("document.documentElement.scrollWidth <= innerWidth")
        assert [entry["text"] for entry in self._seen("log.entryAdded") if entry["level"] == "error"] == []
        own = self.run("location.href.split('#')[0]")
        addresses = [event["request"]["url"] for event in self._seen("network.beforeRequestSent")]
        assert [address for address in addresses if not address.startswith(("data:", own))] == []

    def _seen(self, method):
        return [event["params"] for event in self._events if event.get("method") == method]

    # Reading

    def run(self, script):
        """The value of a JavaScript expression, which may use `await`."""
        expression = f"(async () => JSON.stringify((await ({script})) ?? null))()"
        reply = self.call("script.evaluate", expression=expression, target={"context": self.context}, awaitPromise=True)
        assert reply["type"] == "success", reply["exceptionDetails"]["text"]
        return json.loads(reply["result"]["value"])

    def each(self, selector, expression="node.textContent"):
        """The value of an expression for each `node` that the selector finds."""
        nodes = f"[...document.querySelectorAll({json.dumps(selector)})]"
        return self.run(f"Promise.all({nodes}.map(async (node) => {expression}))")

    def one(self, selector, expression="node.textContent"):
        (value,) = self.each(selector, expression)
        return value

    def wait_until(self, condition):
        """Wait for the first frame in which a JavaScript expression holds."""
        check = f"function check(done) {{ ({condition}) ? done() : requestAnimationFrame(() => check(done)) }}"
        self.run(f"new Promise({check})")

    def has_focus(self, selector):
        return self.one(selector, "node === document.activeElement")

    def box(self, selector):
        """Scroll an element into view, and return its `left`, `right`, `top`, `bottom`, `width` and `height`."""
        return self.one(selector, "(node.scrollIntoView({block: 'center'}), node.getBoundingClientRect())")

    # Keys

    def focus(self, selector):
        self.one(selector, "node.focus()")

    def press(self, *keys, holding=None):
        """Press and release each key in turn."""
        actions = [{"type": kind, "value": key} for key in keys for kind in ("keyDown", "keyUp")]
        if holding:
            actions = [{"type": "keyDown", "value": holding}, *actions, {"type": "keyUp", "value": holding}]
        self._perform({"type": "key", "id": "keyboard", "actions": actions})

    def type(self, selector, text):
        """Write over what a field holds. All but the last key are put in at once, which is much quicker."""
        insert = f"document.execCommand('insertText', false, {json.dumps(text[:-1])})"
        self.one(selector, f"(node.focus(), node.select(), {insert})")
        self.press(text[-1])

    def choose(self, selector, option):
        """Move through a menu with the arrow keys, to the option with this text."""
        distance = self.each(f"{selector} option").index(option) - self.one(selector, "node.selectedIndex")
        self.focus(selector)
        self.press(*(DOWN if distance > 0 else UP) * abs(distance))

    # The pointer, whose `kind` is `mouse` or `touch`

    def hover(self, *places):
        self._point("mouse", map(_move_to, places))

    def click(self, selector, kind="mouse"):
        box = self.box(selector)
        self.drag((box["left"] + box["width"] / 2, box["top"] + box["height"] / 2), kind=kind)

    def drag(self, start, *places, kind="mouse"):
        """Press at one place, move through the others, and let go."""
        press = {"type": "pointerDown", "button": 0}
        release = {"type": "pointerUp", "button": 0}
        self._point(kind, [_move_to(start), press, *map(_move_to, places), release])

    def _point(self, kind, actions):
        self._perform({"type": "pointer", "id": kind, "parameters": {"pointerType": kind}, "actions": list(actions)})

    def _perform(self, source):
        self.call("input.performActions", context=self.context, actions=[source])


def _move_to(place):
    return {"type": "pointerMove", "x": round(place[0]), "y": round(place[1]), "duration": 0}
