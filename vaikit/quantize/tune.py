import types

T = types.SimpleNamespace(
    headroom=2.0,
    spread=1.0,
    floor=0.0,
    pool=0.5,
    iterations=50,
    align=True,
    six=1e-4,
    weight=0.5,
    dweight=0.5,
    bias=0.3,
    inflate=0.5,
    clip=1.0,
    wclip=1.0,
    damp0=0.01,
    damp=0.5,
    own=0.5,
    unit=0.05,
    dwork=30,
)
