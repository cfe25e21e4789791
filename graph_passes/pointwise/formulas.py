"""Each op as a C++ expression of its operands `a`, `b` and `c`, and its attributes.

Floats are FP32. `T` is the result's type and `U` an unsigned type that holds it, of 32 bits or
more, so that integers wrap. No operand makes any of these undefined.
"""

_TWICE_ROOT_OF_TWO_OVER_PI = "1.5957691216f"
_TANH_ARGUMENT = f"{_TWICE_ROOT_OF_TWO_OVER_PI} * x * fmaf(0.044715f * x, x, 1.0f)"

ANY_TYPE = {
    "And": "{a} && {b}",
    "Equal": "{a} == {b}",
    "Greater": "{a} > {b}",
    "GreaterOrEqual": "{a} >= {b}",
    "Identity": "{a}",
    "Less": "{a} < {b}",
    "LessOrEqual": "{a} <= {b}",
    # A NaN on either side wins, unlike with fmaxf and fminf.
    "Max": "{a} > {b} || {a} != {a} ? {a} : {b}",
    "Min": "{a} < {b} || {a} != {a} ? {a} : {b}",
    "Not": "!{a}",
    "Or": "{a} || {b}",
    "Relu": "{a} < 0 ? {T}(0) : {a}",
    "Sign": "{a} > 0 ? {T}(1) : {a} < 0 ? {T}(-1) : {a} == 0 ? {T}(0) : {a}",
    "Where": "{a} ? {b} : {c}",
    "Xor": "{a} != {b}",
}

INTEGER = {
    "Abs": "{a} < 0 ? {T}(-{U}({a})) : {a}",
    "Add": "{T}({U}({a}) + {U}({b}))",
    "BitShift LEFT": "{U}({b}) < {bits} ? {T}({U}({a}) << {b}) : {T}(0)",
    "BitShift RIGHT": "{U}({b}) < {bits} ? {T}({a} >> {b}) : {a} < 0 ? {T}(-1) : {T}(0)",
    "BitwiseAnd": "{T}({a} & {b})",
    "BitwiseNot": "{T}(~{a})",
    "BitwiseOr": "{T}({a} | {b})",
    "BitwiseXor": "{T}({a} ^ {b})",
    "Div": "{b} == 0 ? {T}(0) : is_minus_one({b}) ? {T}(-{U}({a})) : {T}({a} / {b})",
    "Mod 0": "like_divisor(whole_remainder({a}, {b}), {b})",
    "Mod 1": "whole_remainder({a}, {b})",
    "Mul": "{T}({U}({a}) * {U}({b}))",
    "Neg": "{T}(-{U}({a}))",
    "PRelu": "{a} < 0 ? {T}({U}({a}) * {U}({b})) : {a}",
    "Sub": "{T}({U}({a}) - {U}({b}))",
}

_IN_THE_MATH_LIBRARY = (
    "Acos Acosh Asin Asinh Atan Atanh Ceil Cos Cosh Erf Exp Expm1 Floor Log Log1p Sin Sinh Sqrt "
    "Tan Tanh"
)
FLOAT = {op: op.lower() + "f({a})" for op in _IN_THE_MATH_LIBRARY.split()} | {
    "Abs": "fabsf({a})",
    "Add": "{a} + {b}",
    "Celu": "{a} > 0 ? {a} : {alpha} * expm1f({a} / {alpha})",
    "Div": "{a} / {b}",
    "Elu": "{a} < 0 ? {alpha} * expm1f({a}) : {a}",
    "GeGLU none": "gelu({a}) * {b}",
    "GeGLU tanh": "tanh_gelu({a}) * {b}",
    "Gelu none": "gelu({a})",
    "Gelu tanh": "tanh_gelu({a})",
    "HardSigmoid": "saturated({alpha} * {a} + {beta})",
    "HardSwish": "{a} * saturated({a} * (1.0f / 6) + 0.5f)",
    "IsInf 0 0": "false",
    "IsInf 0 1": "{a} == __uint_as_float(0x7f800000u)",
    "IsInf 1 0": "{a} == __uint_as_float(0xff800000u)",
    "IsInf 1 1": "fabsf({a}) == __uint_as_float(0x7f800000u)",
    "IsNaN": "{a} != {a}",
    "LeakyRelu": "{a} < 0 ? {alpha} * {a} : {a}",
    "Mish": "{a} * tanhf(softplus({a}))",
    "Mod 0": "floored_remainder({a}, {b})",
    "Mod 1": "fmodf({a}, {b})",
    "Mul": "__fmul_rn({a}, {b})",  # never part of an FMA, so it rounds as ONNX's does
    "Neg": "-{a}",
    "PRelu": "{a} < 0 ? {b} * {a} : {a}",
    "Pow": "powf({a}, {b})",
    "Reciprocal": "1.0f / {a}",
    "Round": "rintf({a})",
    "Selu": "{gamma} * ({a} > 0 ? {a} : {alpha} * expm1f({a}))",
    "Shrink": "{a} < -{lambd} ? {a} + {bias} : {a} > {lambd} ? {a} - {bias} : 0.0f",
    "Sigmoid": "sigmoid({a})",
    "Softplus": "softplus({a})",
    "Softsign": "{a} / (1.0f + fabsf({a}))",
    "Sub": "{a} - {b}",
    "SwiGLU": "{a} * sigmoid({alpha} * {a}) * {b}",
    "Swish": "{a} * sigmoid({alpha} * {a})",
    "ThresholdedRelu": "{a} > {alpha} ? {a} : 0.0f",
}

# For results that are rounded to 16 bits, where the forms above would outlast the memory traffic.
CHEAP = {
    "Celu": "{a} > 0 ? {a} : {alpha} * cheap_expm1({a} * (1.0f / {alpha}))",
    "Elu": "{a} < 0 ? {alpha} * cheap_expm1({a}) : {a}",
    "Erf": "cheap_erf({a})",
    "Exp": "cheap_exp({a})",
    "Expm1": "cheap_expm1({a})",
    "GeGLU none": "cheap_gelu({a}) * {b}",
    "GeGLU tanh": "cheap_tanh_gelu({a}) * {b}",
    "Gelu none": "cheap_gelu({a})",
    "Gelu tanh": "cheap_tanh_gelu({a})",
    "Log1p": "cheap_log1p({a})",
    "Mish": "cheap_mish({a})",
    "Mul": "{a} * {b}",
    "Selu": "{gamma} * ({a} > 0 ? {a} : {alpha} * cheap_expm1({a}))",
    "Sigmoid": "cheap_sigmoid({a})",
    "Softplus": "cheap_softplus({a})",
    "SwiGLU": "{a} * cheap_sigmoid({alpha} * {a}) * {b}",
    "Swish": "{a} * cheap_sigmoid({alpha} * {a})",
    "Tanh": "cheap_tanh({a})",
}

# By exponent. The square root is spelled so that -0 and -infinity give what pow does.
POWERS = {
    -2.0: "(1.0f / {a}) * (1.0f / {a})",
    -1.0: "1.0f / {a}",
    -0.5: "1.0f / power_of_half({a})",
    0.5: "power_of_half({a})",
    1.0: "{a}",
    2.0: "__fmul_rn({a}, {a})",
    3.0: "__fmul_rn({a} * {a}, {a})",
    4.0: "__fmul_rn({a} * {a}, {a} * {a})",
}

# Lambdas, as a body can't define functions. Each calls only those above it.
HELPERS = {
    "is_minus_one": "(auto x) { return x < 0 && x + 1 == 0; }",
    "whole_remainder": """(auto x, auto y) {
        return decltype(x)(y == 0 || is_minus_one(y) ? 0 : x % y); }""",
    "like_divisor": """(auto rest, auto y) {
        return decltype(y)(rest != 0 && (rest < 0) != (y < 0) ? rest + y : rest); }""",
    "whole_power": """(int64_t x, auto n) -> uint64_t {
        if (n < 0 && x != 1 && x != -1) return 0;
        uint64_t result = 1, square = x;
        for (uint64_t rest = n < 0 ? n & 1 : n; rest; rest >>= 1, square *= square)
          if (rest & 1) result *= square;
        return result; }""",
    # CUDA's pow can be two roundings short of a whole result, which truncation would make one less.
    "snapped": """(double x) {
        return fabs(x - rint(x)) <= fabs(x) * 0x1p-51 ? rint(x) : x;
    }""",
    "signed_power": """(float x, auto n) {
        float const magnitude = powf(fabsf(x), float(n));
        return n & 1 ? copysignf(magnitude, x) : magnitude; }""",
    "truncated": """(double x) -> int64_t {
        return x != x ? 0 : x >= 0x1p63 ? int64_t(~0ull >> 1)
             : x <= -0x1p63 ? int64_t(1ull << 63) : int64_t(x); }""",
    "floored_remainder": """(float x, float y) {
        float const rest = fmodf(x, y);
        return rest == 0 ? copysignf(0.0f, y) : like_divisor(rest, y); }""",
    "power_of_half": """(float x) {
        return x == __uint_as_float(0xff800000u) ? -x : fabsf(sqrtf(x)); }""",
    "saturated": "(float x) { return x < 0 ? 0.0f : x > 1 ? 1.0f : x; }",
    "sigmoid": "(float x) { return 1.0f / (1.0f + expf(-x)); }",
    "softplus": "(float x) { return (x < 0 ? 0.0f : x) + log1pf(expf(-fabsf(x))); }",
    "gelu": "(float x) { return 0.5f * x * (1.0f + erff(x * 0.70710678119f)); }",
    "tanh_gelu": f"(float x) {{ return x * sigmoid({_TANH_ARGUMENT}); }}",
    # One instruction each, on the special-function unit. Results below 1e-38 become 0.
    "approximate_exp2": """(float x) {
        float y; asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x)); return y; }""",
    "approximate_log2": """(float x) {
        float y; asm("lg2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x)); return y; }""",
    "approximate_inverse": """(float x) {
        float y; asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x)); return y; }""",
    "cheap_exp": "(float x) { return approximate_exp2(x * 1.4426950409f); }",
    "cheap_sigmoid": "(float x) { return approximate_inverse(1.0f + cheap_exp(-x)); }",
    "cheap_tanh_gelu": f"(float x) {{ return x * cheap_sigmoid({_TANH_ARGUMENT}); }}",
    # Near 0, where a difference would lose every digit, the forms of expm1, tanh, log1p and erf
    # take a series.
    "cheap_expm1": """(float x) {
        float const series = x * fmaf(x, fmaf(x, 1.0f / 6, 0.5f), 1.0f), far = cheap_exp(x) - 1.0f;
        return fabsf(x) < 0.04f ? series : far; }""",
    "cheap_tanh": """(float x) {
        float const series = x * fmaf(x * x, -1.0f / 3, 1.0f);
        float const far = fmaf(2.0f, cheap_sigmoid(2.0f * x), -1.0f);
        return fabsf(x) < 0.08f ? series : far; }""",
    "cheap_log1p": """(float x) {
        float const series = x * fmaf(x, fmaf(x, 1.0f / 3, -0.5f), 1.0f);
        float const far = approximate_log2(1.0f + x) * 0.69314718056f;
        return fabsf(x) < 0.03f ? series : far; }""",
    "cheap_softplus": "(float x) { return fmaxf(x, 0.0f) + cheap_log1p(cheap_exp(-fabsf(x))); }",
    # Abramowitz and Stegun's 7.1.26, for x of 0 or more. Its error is under 1.5e-7.
    "cheap_erfc": """(float x) {
        float const t = approximate_inverse(fmaf(0.3275911f, x, 1.0f));
        float const high = fmaf(fmaf(1.061405429f, t, -1.453152027f), t, 1.421413741f);
        return fmaf(fmaf(high, t, -0.284496736f), t, 0.254829592f) * t * cheap_exp(-x * x); }""",
    "cheap_erf": """(float x) {
        float const series = x * fmaf(x * x, -0.37612638903f, 1.1283791671f);
        float const far = copysignf(1.0f - cheap_erfc(fabsf(x)), x);
        return fabsf(x) < 0.08f ? series : far; }""",
    "cheap_gelu": """(float x) {
        float const tail = 0.5f * cheap_erfc(fabsf(x) * 0.70710678119f);
        return x * (x < 0 ? tail : 1.0f - tail); }""",
    # With e = exp(x), tanh(log(1 + e)) is n / (n + 2), where n = e (e + 2).
    "cheap_mish": """(float x) {
        float const e = cheap_exp(fminf(x, 20.0f)), n = e * (e + 2.0f);
        return x * (n * approximate_inverse(n + 2.0f)); }""",
}
