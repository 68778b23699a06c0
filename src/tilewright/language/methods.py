"""Binds a tile's operators and methods to the language's functions."""

from tilewright.language import (
    arithmetic,
    complex_math,
    composite,
    conversions,
    functions,
    members,
    operands,
    packing,
    products,
    reductions,
    shapes,
    subscripts,
)
from tilewright.language.semantics import Semantics
from tilewright.language.tile import Tile

TILE_SEMANTICS: Semantics[Tile] = Semantics(
    elementwise=functions.elementwise,
    clip=functions.clip,
    detach=arithmetic.detach,
    matmul=products.matmul,
    make_complex=complex_math.make,
    astype=conversions.astype,
    reinterpret=packing.reinterpret,
    constant_int=operands.constant_int,
    zeros=shapes.zeros,
    reshape=shapes.reshape,
    permute=shapes.permute,
    broadcast_to=shapes.broadcast_to,
    index=subscripts.index,
    member=composite.member,
    component=members.component,
    sum=reductions.sum,
    prod=reductions.prod,
    mean=reductions.mean,
    min=reductions.min,
    max=reductions.max,
    any=reductions.any,
    all=reductions.all,
    argmin=reductions.argmin,
    argmax=reductions.argmax,
    cumsum=reductions.cumsum,
    cumprod=reductions.cumprod,
)
