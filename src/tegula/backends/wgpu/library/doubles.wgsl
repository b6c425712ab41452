// A float64 is held as its bits. A finite one's size is `double_mantissa * 2^double_exponent`.

const DOUBLE_NAN = vec2u(0u, 0x7FF80000u);

const DOUBLE_INFINITY = vec2u(0u, 0x7FF00000u);

fn double_abs(a: vec2u) -> vec2u {
    return vec2u(a.x, a.y & 0x7FFFFFFFu);
}

fn double_neg(a: vec2u) -> vec2u {
    return vec2u(a.x, a.y ^ 0x80000000u);
}

fn double_signed(size: vec2u, sign: u32) -> vec2u {
    return vec2u(size.x, size.y | (sign & 0x80000000u));
}

fn double_is_nan(a: vec2u) -> bool {
    return long_below(DOUBLE_INFINITY, double_abs(a));
}

fn double_is_finite(a: vec2u) -> bool {
    return (a.y & 0x7FF00000u) != 0x7FF00000u;
}

fn double_is_zero(a: vec2u) -> bool {
    return long_is_zero(double_abs(a));
}

fn double_mantissa(a: vec2u) -> vec2u {
    return vec2u(a.x, (a.y & 0xFFFFFu) | select(0u, 0x100000u, (a.y & 0x7FF00000u) != 0u));
}

fn double_exponent(a: vec2u) -> i32 {
    return max(i32((a.y >> 20u) & 0x7FFu), 1) - 1075;
}

fn double_rank(a: vec2u) -> vec2u {
    return select(a, long_neg(double_abs(a)), long_is_negative(a));
}

fn double_eq(a: vec2u, b: vec2u) -> bool {
    return (all(a == b) & !double_is_nan(a)) | double_is_zero(a | b);
}

fn double_lt(a: vec2u, b: vec2u) -> bool {
    return !(double_is_nan(a) | double_is_nan(b)) & long_less(double_rank(a), double_rank(b));
}

fn double_le(a: vec2u, b: vec2u) -> bool {
    return double_lt(a, b) | double_eq(a, b);
}

fn double_min(a: vec2u, b: vec2u) -> vec2u {
    return select(a, b, double_is_nan(a) | double_lt(b, a));
}

fn double_max(a: vec2u, b: vec2u) -> vec2u {
    return select(a, b, double_is_nan(a) | double_lt(a, b));
}

// What a shift to the right drops, as a fraction of 2^64. Past 64 places it only stays nonzero.
fn dropped_fraction(a: vec2u, count: u32) -> vec2u {
    return select(long_shl(a, 64u - count), vec2u(u32(!long_is_zero(a)), 0u), count > 64u);
}

fn nearest_shr(a: vec2u, count: u32) -> vec2u {
    let whole = long_shr(a, count);
    let is_raised = long_below(vec2u(0u, 0x80000000u), dropped_fraction(a, count) | vec2u(whole.x & 1u, 0u));
    return long_add(whole, vec2u(u32(is_raised), 0u));
}

// The bits of the float that is nearest to `size * 2^exponent`.
fn nearest_bits(size: vec2u, exponent: i32, mantissa: u32, bias: i32) -> vec2u {
    let zeros = long_leading_zeros(size);
    let field = exponent + 63 - i32(zeros) + bias;
    let digits = nearest_shr(long_shl(size, zeros), 63u - mantissa + u32(max(1 - field, 0)));
    let upper = long_shl(vec2u(u32(clamp(field - 1, 0, 2 * bias + 1)), 0u), mantissa);
    let infinity = long_shl(vec2u(u32(2 * bias + 1), 0u), mantissa);
    return select(select(long_add(upper, digits), infinity, field > 2 * bias), vec2u(), zeros == 64u);
}

fn double_nearest(size: vec2u, exponent: i32, sign: u32) -> vec2u {
    return double_signed(nearest_bits(size, exponent, 52u, 1023), sign);
}

fn float_nearest(size: vec2u, exponent: i32, sign: u32) -> f32 {
    return float_from(nearest_bits(size, exponent, 23u, 127).x | (sign & 0x80000000u));
}

fn float_to_double(x: f32) -> vec2u {
    let size = float_size(x);
    let zeros = max(countLeadingZeros(size), 8u) - 8u;
    let normal = size << zeros;
    let raise = select(896u - zeros, 1792u, size >= 0x7F800000u);
    let wide = vec2u(normal << 29u, (normal >> 3u) + (raise << 20u));
    return double_signed(select(wide, vec2u(), size == 0u), bitcast<u32>(x));
}

fn double_to_float(a: vec2u) -> f32 {
    let nearest = float_nearest(double_mantissa(a), double_exponent(a), a.y);
    return select(nearest, float_from(0x7FC00000u | (a.y & 0x80000000u)), double_is_nan(a));
}

fn word_to_double(size: u32, sign: u32) -> vec2u {
    let zeros = countLeadingZeros(size);
    let top = word_shl(size, zeros);
    let bits = vec2u(top << 21u, (top >> 11u) + ((1053u - zeros) << 20u));
    return double_signed(select(bits, vec2u(), size == 0u), sign);
}

// Truncates, and keeps the result from `-below` to `above`.
fn double_to_long(a: vec2u, below: vec2u, above: vec2u) -> vec2u {
    let exponent = double_exponent(a);
    let mantissa = double_mantissa(a);
    let whole = select(long_shl(mantissa, u32(exponent)), long_shr(mantissa, u32(-exponent)), exponent < 0);
    let most = select(above, below, long_is_negative(a));
    let size = select(whole, most, (exponent > 11) | long_below(most, whole));
    return select(select(size, long_neg(size), long_is_negative(a)), vec2u(), double_is_nan(a));
}

fn double_floor(a: vec2u) -> vec2u {
    let exponent = double_exponent(a);
    let size = double_abs(a);
    let fraction = long_sub(long_shl(vec2u(1u, 0u), u32(-exponent)), vec2u(1u, 0u));
    let whole = select(size, long_add(size, fraction), long_is_negative(a)) & ~fraction;
    let small = vec2u(0u, select(0u, 0x3FF00000u, long_is_negative(a) & !double_is_zero(a)));
    return select(double_signed(select(whole, small, exponent < -52), a.y), a, exponent >= 0);
}

fn double_ceil(a: vec2u) -> vec2u {
    return double_neg(double_floor(double_neg(a)));
}

fn double_rint(a: vec2u) -> vec2u {
    let exponent = double_exponent(a);
    return select(double_nearest(nearest_shr(double_mantissa(a), u32(-exponent)), 0, a.y), a, exponent >= 0);
}

// C's fmod, which is exact.
fn double_remainder(a: vec2u, b: vec2u) -> vec2u {
    if !double_is_finite(a) | double_is_nan(b) | double_is_zero(b) {
        return DOUBLE_NAN;
    }
    if long_below(double_abs(a), double_abs(b)) {
        return a;
    }
    let zeros = long_leading_zeros(double_mantissa(b)) - 11u;
    let divisor = long_shl(double_mantissa(b), zeros);
    let exponent = double_exponent(b) - i32(zeros);
    var rest = double_mantissa(a);
    for (var place = double_exponent(a); place >= exponent; place--) {
        rest = long_shl(select(long_sub(rest, divisor), rest, long_below(rest, divisor)), 1u);
    }
    return double_nearest(rest, exponent - 1, a.y);
}

// Where the adapter has float64.

fn native(a: vec2u) -> f64 {
    return bitcast<f64>((u64(a.y + hidden_zero) << 32u) | u64(a.x));
}

fn native_bits(x: f64) -> vec2u {
    let bits = bitcast<u64>(x);
    return vec2u(u32(bits), u32(bits >> 32u));
}

// Where it has not. These round as IEEE 754 says.

fn soft_add(a: vec2u, b: vec2u) -> vec2u {
    let is_swapped = long_below(double_abs(a), double_abs(b));
    let large = select(a, b, is_swapped);
    let small = select(b, a, is_swapped);
    let opposed = long_is_negative(a ^ b);
    let gap = u32(double_exponent(large) - double_exponent(small));
    let upper = long_shl(double_mantissa(large), 10u);
    let lower = long_shl(double_mantissa(small), 10u);
    let aligned = long_shr(lower, gap) | vec2u(u32(!long_is_zero(dropped_fraction(lower, gap))), 0u);
    let total = long_add(upper, select(aligned, long_neg(aligned), opposed));
    let sign = select(large.y, a.y & b.y, long_is_zero(total));
    let special = select(large, DOUBLE_NAN, opposed & !double_is_finite(small));
    return select(special, double_nearest(total, double_exponent(large) - 10, sign), double_is_finite(large));
}

fn soft_mul(a: vec2u, b: vec2u) -> vec2u {
    let zeros = vec2u(long_leading_zeros(double_mantissa(a)), long_leading_zeros(double_mantissa(b)));
    let size = long_mul_high(long_shl(double_mantissa(a), zeros.x), long_shl(double_mantissa(b), zeros.y));
    let exponent = double_exponent(a) + double_exponent(b) + 64 - i32(zeros.x + zeros.y);
    let is_nan = double_is_nan(a) | double_is_nan(b) | double_is_zero(a) | double_is_zero(b);
    let special = select(double_signed(DOUBLE_INFINITY, a.y ^ b.y), DOUBLE_NAN, is_nan);
    return select(special, double_nearest(size, exponent, a.y ^ b.y), double_is_finite(a) & double_is_finite(b));
}

fn soft_div(a: vec2u, b: vec2u) -> vec2u {
    let is_infinite = !double_is_finite(a) | double_is_zero(b);
    let is_zero = !double_is_finite(b) | double_is_zero(a);
    if is_infinite | is_zero {
        let is_nan = (is_infinite & is_zero) | double_is_nan(a) | double_is_nan(b);
        return select(double_signed(select(vec2u(), DOUBLE_INFINITY, is_infinite), a.y ^ b.y), DOUBLE_NAN, is_nan);
    }
    let zeros = vec2u(long_leading_zeros(double_mantissa(a)), long_leading_zeros(double_mantissa(b))) - 1u;
    let divisor = long_shl(double_mantissa(b), zeros.y);
    var rest = long_shl(double_mantissa(a), zeros.x);
    var quotient = vec2u();
    for (var place = hidden_zero; place < 58u; place++) {
        let fits = !long_below(rest, divisor);
        rest = long_shl(select(rest, long_sub(rest, divisor), fits), 1u);
        quotient = long_shl(quotient, 1u) | vec2u(u32(fits), 0u);
    }
    let exponent = double_exponent(a) - double_exponent(b) - i32(zeros.x) + i32(zeros.y) - 57;
    return double_nearest(quotient | vec2u(u32(!long_is_zero(rest)), 0u), exponent, a.y ^ b.y);
}

fn soft_sqrt(a: vec2u) -> vec2u {
    if double_is_zero(a) | long_is_negative(a) | !double_is_finite(a) {
        return select(a, DOUBLE_NAN, long_is_negative(a) & !double_is_zero(a));
    }
    let zeros = i32(long_leading_zeros(double_mantissa(a)));
    let shift = zeros - ((double_exponent(a) - zeros) & 1);
    var digits = long_shl(double_mantissa(a), u32(shift));
    var rest = vec2u();
    var root = vec2u();
    for (var place = hidden_zero; place < 56u; place++) {
        rest = long_shl(rest, 2u) | vec2u(digits.y >> 30u, 0u);
        digits = long_shl(digits, 2u);
        let trial = long_shl(root, 2u) | vec2u(1u, 0u);
        let fits = !long_below(rest, trial);
        rest = select(rest, long_sub(rest, trial), fits);
        root = long_shl(root, 1u) | vec2u(u32(fits), 0u);
    }
    let exponent = ((double_exponent(a) - shift) >> 1u) - 24;
    return double_nearest(root | vec2u(u32(!long_is_zero(rest)), 0u), exponent, 0u);
}
