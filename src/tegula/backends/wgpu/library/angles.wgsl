// Payne and Hanek's reduction: only the digits of 2/pi near an angle's last place decide where it ends.

// The binary digits of 2/pi, after 64 zeros.
const TWO_OVER_PI = array<u32, 40>(
    0x00000000u, 0x00000000u, 0xA2F9836Eu, 0x4E441529u, 0xFC2757D1u, 0xF534DDC0u, 0xDB629599u, 0x3C439041u,
    0xFE5163ABu, 0xDEBBC561u, 0xB7246E3Au, 0x424DD2E0u, 0x06492EEAu, 0x09D1921Cu, 0xFE1DEB1Cu, 0xB129A73Eu,
    0xE88235F5u, 0x2EBB4484u, 0xE99C7026u, 0xB45F7E41u, 0x3991D639u, 0x835339F4u, 0x9C845F8Bu, 0xBDF9283Bu,
    0x1FF897FFu, 0xDE05980Fu, 0xEF2F118Bu, 0x5A0A6D1Fu, 0x6D367ECFu, 0x27CB09B7u, 0x4F463F66u, 0x9E5FEA2Du,
    0x7527BAC7u, 0xEBE5F17Bu, 0x3D0739F7u, 0x8A5292EAu, 0x6BFB5FB1u, 0x1F8D5D08u, 0x56033046u, 0xFC7B6BABu,
);

const QUARTER_PI = vec2u(0x2168C234u, 0xC90FDAA2u);

// The angle is `quarter * pi/2` and a rest of `size * 2^exponent`, with the upper bit of `sign`.
struct Angle {
    quarter: u32,
    size: vec2u,
    exponent: i32,
    sign: u32,
}

// For a finite float64 of at least one half.
fn reduced_angle(a: vec2u) -> Angle {
    let mantissa = double_mantissa(a);
    let first = u32(double_exponent(a) + 62);
    var digits = TWO_OVER_PI;
    var carry = vec2u();
    var turns = vec4u();
    for (var word = 6u + hidden_zero; word > 0u; word--) {
        let at = min(first / 32u + word, 39u);
        let factor = long_shl(vec2u(digits[at], digits[at - 1u]), first % 32u).y;
        let low = long_add(whole_product(mantissa.x, factor), vec2u(carry.x, 0u));
        carry = long_add(whole_product(mantissa.y, factor), long_add(vec2u(low.y, 0u), vec2u(carry.y, 0u)));
        turns = vec4u(turns.yzw, low.x);
    }
    let sign = turns.w << 2u;
    let fraction = turns ^ vec4u(u32(i32(sign) >> 31u));
    let upper = vec2u(fraction.z, fraction.w & 0x3FFFFFFFu);
    let zeros = long_leading_zeros(upper);
    let top = long_shl(upper, zeros) | long_shr(fraction.xy, 64u - zeros);
    return Angle((turns.w >> 30u) + (sign >> 31u), long_mul_high(top, QUARTER_PI), -61 - i32(zeros), sign);
}
