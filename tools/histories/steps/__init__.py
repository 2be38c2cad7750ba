"""All that can happen in a history.

A step is a function that takes the world, acts on the real servers, brings the model up to date, and says what it
did. To add one, put it in the module of its kind, under that module's menu:

    @EVENTS.step(weight=2, when=lambda world: world.running_standby)
    def pause_replay(world: World) -> None: ...

A step that runs bbpipe hands the outcome to the oracle, with any reasons that the history gives for a refusal.
"""
