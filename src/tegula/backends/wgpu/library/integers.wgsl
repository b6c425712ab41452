// A 64-bit integer is a pair of words, the low one first. GPUs have no wider arithmetic in any case.

fn long_from(x: i32) -> vec2u {
    return vec2u(u32(x), u32(x >> 31u));
}

fn long_is_negative(a: vec2u) -> bool {
    return a.y >= 0x80000000u;
}

fn long_is_zero(a: vec2u) -> bool {
    return (a.x | a.y) == 0u;
}

fn long_add(a: vec2u, b: vec2u) -> vec2u {
    let low = a.x + b.x;
    return vec2u(low, a.y + b.y + u32(low < a.x));
}

fn long_sub(a: vec2u, b: vec2u) -> vec2u {
    return vec2u(a.x - b.x, a.y - b.y - u32(a.x < b.x));
}

fn long_neg(a: vec2u) -> vec2u {
    return long_sub(vec2u(), a);
}

fn long_abs(a: vec2u) -> vec2u {
    return select(a, long_neg(a), long_is_negative(a));
}

fn whole_product(a: u32, b: u32) -> vec2u {
    let lower = (a >> 16u) * (b & 0xFFFFu) + (((a & 0xFFFFu) * (b & 0xFFFFu)) >> 16u);
    let upper = (a & 0xFFFFu) * (b >> 16u) + (lower & 0xFFFFu);
    return vec2u(a * b, (a >> 16u) * (b >> 16u) + (lower >> 16u) + (upper >> 16u));
}

fn long_mul(a: vec2u, b: vec2u) -> vec2u {
    return whole_product(a.x, b.x) + vec2u(0u, a.x * b.y + a.y * b.x);
}

// The upper half of the product. Its last bit is also set if any bit of the lower half is.
fn long_mul_high(a: vec2u, b: vec2u) -> vec2u {
    let lowest = whole_product(a.x, b.x);
    let lower = long_add(whole_product(a.y, b.x), vec2u(lowest.y, 0u));
    let upper = long_add(whole_product(a.x, b.y), vec2u(lower.x, 0u));
    let high = long_add(whole_product(a.y, b.y), long_add(vec2u(lower.y, 0u), vec2u(upper.y, 0u)));
    return high | vec2u(u32((lowest.x | upper.x) != 0u), 0u);
}

fn long_below(a: vec2u, b: vec2u) -> bool {
    return select(a.y < b.y, a.x < b.x, a.y == b.y);
}

fn long_less(a: vec2u, b: vec2u) -> bool {
    return select(i32(a.y) < i32(b.y), a.x < b.x, a.y == b.y);
}

fn long_count(a: vec2u) -> u32 {
    return select(64u, a.x, a.y == 0u);
}

fn word_shl(a: u32, count: u32) -> u32 {
    return select(0u, a << (count & 31u), count < 32u);
}

fn word_shr(a: u32, count: u32) -> u32 {
    return select(0u, a >> (count & 31u), count < 32u);
}

fn long_shl(a: vec2u, count: u32) -> vec2u {
    let crossing = select(word_shl(a.x, count - 32u), word_shr(a.x, 32u - count), count < 32u);
    return vec2u(word_shl(a.x, count), word_shl(a.y, count) | crossing);
}

fn long_shr(a: vec2u, count: u32) -> vec2u {
    let crossing = select(word_shr(a.y, count - 32u), word_shl(a.y, 32u - count), count < 32u);
    return vec2u(word_shr(a.x, count) | crossing, word_shr(a.y, count));
}

fn long_shr_signed(a: vec2u, count: u32) -> vec2u {
    let signs = vec2u(u32(i32(a.y) >> 31u));
    return long_shr(a ^ signs, count) ^ signs;
}

fn long_leading_zeros(a: vec2u) -> u32 {
    return select(countLeadingZeros(a.y), 32u + countLeadingZeros(a.x), a.y == 0u);
}

// Each division gives the quotient, then the remainder. Both are zero if the divisor is.
fn word_divide(a: u32, b: u32) -> vec2u {
    let quotient = a / max(b, 1u);
    return select(vec2u(quotient, a - quotient * b), vec2u(), b == 0u);
}

fn word_floor_divide(a: i32, b: i32) -> vec2i {
    let sizes = vec2i(word_divide(u32(abs(a)), u32(abs(b))));
    let quotient = select(sizes.x, -sizes.x - i32(sizes.y != 0), (a ^ b) < 0);
    return select(vec2i(quotient, a - quotient * b), vec2i(), b == 0);
}

fn long_divide(a: vec2u, b: vec2u) -> vec4u {
    if (a.y | b.y) == 0u || long_is_zero(b) {
        let short = word_divide(a.x, b.x);
        return vec4u(short.x, 0u, short.y, 0u);
    }
    var quotient = vec2u();
    var rest = a;
    for (var place = i32(long_leading_zeros(b)) - i32(long_leading_zeros(a)); place >= 0; place--) {
        let part = long_shl(b, u32(place));
        let fits = !long_below(rest, part);
        rest = select(rest, long_sub(rest, part), fits);
        quotient = long_shl(quotient, 1u) | vec2u(u32(fits), 0u);
    }
    return vec4u(quotient, rest);
}

fn long_floor_divide(a: vec2u, b: vec2u) -> vec4u {
    let sizes = long_divide(long_abs(a), long_abs(b));
    let opposed = long_is_negative(a ^ b);
    let inexact = opposed & !long_is_zero(sizes.zw);
    let quotient = select(select(sizes.xy, long_neg(sizes.xy), opposed), ~sizes.xy, inexact);
    let rest = select(sizes.zw, long_neg(sizes.zw), long_is_negative(a));
    return vec4u(quotient, select(rest, long_add(rest, b), inexact));
}

fn long_clamp(a: vec2u, most: u32) -> u32 {
    return select(select(most, min(a.x, most), a.y == 0u), 0u, long_is_negative(a));
}
