"""The pages of the KV cache, unquantised or in eight bits, and how a step writes to them."""

import jax.numpy as jnp
from flax import struct
from jax import Array, lax
from jax.typing import DTypeLike
from jaxtyping import Float, Float32, Int8, Int32

CACHE_DTYPES = {"auto": None, "int8": jnp.int8, "fp8": jnp.float8_e4m3fn}
"""The values of `--kv-cache-dtype`. None is the dtype of the activations."""


@struct.dataclass
class QuantisedPages:
    """Keys and values in eight bits, with a scale for each token and head. Indexing it dequantises pages.

    Both arrays end in an axis of 128 or more, so a TPU pads neither, however few heads a chip has.
    """

    bits: Int8[Array, "pages page_size two_kv_heads_times_head_dim"]
    """FP8 too is stored as int8, since a CPU would convert a whole FP8 array to write one row."""
    scales: Float32[Array, "pages two_kv_heads page_size"]
    """Each scale is exact in bfloat16, the dtype in which a GPU multiplies by it."""
    dtype: DTypeLike = struct.field(pytree_node=False)
    """The dtype that `bits` encode: int8 or float8_e4m3fn."""

    @staticmethod
    def of(pages: Float[Array, "pages page_size two_kv_heads head_dim"], dtype: DTypeLike) -> "QuantisedPages":
        bits, scales = _quantise(pages, dtype)
        return QuantisedPages(lax.collapse(bits, 2), scales.mT, dtype)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the dequantised pages."""
        (pages, page_size, width), heads = self.bits.shape, self.scales.shape[1]
        return pages, page_size, heads, width // heads

    def __getitem__(self, pages: Array) -> Float32[Array, "*pages page_size two_kv_heads head_dim"]:
        bits = self.bits[pages].reshape(*pages.shape, *self.shape[1:])
        return widen(bits, self.dtype, jnp.float32) * self.scales[pages].mT[..., None]

    def head(self, pages: Int32[Array, " pages"], head: Array) -> Float32[Array, "pages page_size head_dim"]:
        bits = self.bits.reshape(self.shape)[pages, :, head]
        return widen(bits, self.dtype, jnp.float32) * self.scales[pages, head][..., None]


Pages = Float[Array, "pages page_size two_kv_heads head_dim"] | QuantisedPages
"""Keys are in the even heads, and values in the odd ones."""


def widen(bits: Int8[Array, "*shape"], stored_dtype: DTypeLike, dtype: DTypeLike) -> Float[Array, "*shape"]:
    """Converts stored bits to numbers, without their scales. This is exact in bfloat16."""
    if stored_dtype == jnp.int8:
        return bits.astype(dtype)
    # Hopper has no conversion from FP8 straight to bfloat16.
    return lax.bitcast_convert_type(bits, stored_dtype).astype(jnp.float32).astype(dtype)


def largest_value(dtype: DTypeLike) -> float:
    """Returns what a row's largest magnitude is scaled to."""
    return 127.0 if dtype == jnp.int8 else float(jnp.finfo(dtype).max)


def to_bits(scaled: Float32[Array, "*shape"], stored_dtype: DTypeLike) -> Int8[Array, "*shape"]:
    """Quantises numbers that have been divided by their scales. It is the inverse of `widen`."""
    scaled = jnp.clip(scaled, -largest_value(stored_dtype), largest_value(stored_dtype))
    if stored_dtype == jnp.int8:
        return jnp.round(scaled).astype(jnp.int8)
    return lax.bitcast_convert_type(scaled.astype(stored_dtype), jnp.int8)


def write_tokens(
    cache: Pages, pages: Int32[Array, " tokens"], offsets: Int32[Array, " tokens"], new: Float[Array, "tokens h d"]
) -> Pages:
    """Stores each token's keys and values at its offset in its page. A page beyond the last drops the token."""
    if not isinstance(cache, QuantisedPages):
        return cache.at[pages, offsets].set(new.astype(cache.dtype), mode="drop")
    bits, scales = _quantise(new, cache.dtype)
    return QuantisedPages(
        cache.bits.at[pages, offsets].set(lax.collapse(bits, 1), mode="drop"),
        lax.platform_dependent(cache.scales, pages, offsets, scales, tpu=_set_by_page, default=_set_by_element),
        cache.dtype,
    )


def _quantise(x: Float[Array, "*rows head_dim"], dtype: DTypeLike) -> tuple[Int8[Array, "*rows head_dim"], Array]:
    """Scales each row so that its largest magnitude becomes the dtype's. A row with a NaN gets a NaN scale."""
    x, largest = x.astype(jnp.float32), largest_value(dtype)
    scales = lax.reduce_precision(jnp.abs(x).max(-1, keepdims=True) / largest, exponent_bits=8, mantissa_bits=7)
    return to_bits(x / jnp.where(scales > 0, scales, 1), dtype), scales[..., 0]


# A scatter whose window lies between indexed axes may make the compiler transpose the whole array. These have none.
def _set_by_element(scales: Array, pages: Array, offsets: Array, new: Float32[Array, "tokens heads"]) -> Array:
    return scales.at[pages[:, None], jnp.arange(new.shape[1]), offsets[:, None]].set(new, mode="drop")


def _set_by_page(scales: Array, pages: Array, offsets: Array, new: Float32[Array, "tokens heads"]) -> Array:
    """Updates whole pages, as a TPU moves whole tiles. Clearing and then raising lets several tokens share a page."""
    is_written = jnp.arange(scales.shape[-1]) == offsets[:, None, None]
    cleared = scales.at[pages].min(jnp.where(is_written, jnp.zeros_like(new[..., None]), jnp.inf), mode="drop")
    return cleared.at[pages].max(jnp.where(is_written, new[..., None], 0), mode="drop")
