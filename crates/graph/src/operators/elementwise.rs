//! Operators that compute each element on its own.

use super::{Call, Operator};
use crate::builder::Built;
use crate::error::ensure;
use crate::{Binary, DType, Unary};

macro_rules! unary {
    ($name:literal, $function:ident) => {
        unary!($name, |_c| Unary::$function)
    };
    ($name:literal, |$c:ident| $function:expr) => {
        (
            $name,
            |$c| {
                let (function, x) = ($function, $c.input(0)?);
                $c.unary(function, x)
            },
            "",
        )
    };
}

macro_rules! binary {
    ($name:literal, $function:ident) => {
        ($name, |c| combine(c, Binary::$function), "")
    };
}

pub(super) const OPERATORS: &[Operator] = &[
    unary!("Abs", Abs),
    unary!("Acos", Acos),
    unary!("Acosh", Acosh),
    unary!("Asin", Asin),
    unary!("Asinh", Asinh),
    unary!("Atan", Atan),
    unary!("Atanh", Atanh),
    unary!("BitwiseNot", BitwiseNot),
    unary!("Ceil", Ceil),
    unary!("Celu", |c| Unary::Celu { alpha: c.float_or("alpha", 1.0)? }),
    unary!("Cos", Cos),
    unary!("Cosh", Cosh),
    unary!("Elu", |c| Unary::Selu { alpha: c.float_or("alpha", 1.0)?, gamma: 1.0 }),
    unary!("Erf", Erf),
    unary!("Exp", Exp),
    unary!("Expm1", Expm1),
    unary!("Floor", Floor),
    unary!("HardSigmoid", |c| Unary::HardSigmoid {
        alpha: c.float_or("alpha", 0.2)?,
        beta: c.float_or("beta", 0.5)?,
    }),
    unary!("HardSwish", HardSwish),
    unary!("IsInf", |c| Unary::IsInf {
        negative: c.flag("detect_negative", true)?,
        positive: c.flag("detect_positive", true)?,
    }),
    unary!("IsNaN", IsNan),
    unary!("LeakyRelu", |c| Unary::LeakyRelu { alpha: c.float_or("alpha", 0.01)? }),
    unary!("Log", Log),
    unary!("Log1p", Log1p),
    unary!("Mish", Mish),
    unary!("Neg", Neg),
    unary!("Not", Not),
    unary!("Reciprocal", Reciprocal),
    unary!("Relu", RELU),
    unary!("Round", Round),
    unary!("Selu", |c| Unary::Selu {
        alpha: c.float_or("alpha", 1.673_263_2)?,
        gamma: c.float_or("gamma", 1.050_701)?,
    }),
    unary!("Shrink", |c| Unary::Shrink {
        bias: c.float_or("bias", 0.0)?,
        lambda: c.float_or("lambd", 0.5)?,
    }),
    unary!("Sigmoid", Sigmoid),
    unary!("Sign", Sign),
    unary!("Sin", Sin),
    unary!("Sinh", Sinh),
    unary!("Softplus", Softplus),
    unary!("Softsign", Softsign),
    unary!("Sqrt", Sqrt),
    unary!("Tan", Tan),
    unary!("Tanh", Tanh),
    unary!("ThresholdedRelu", |c| Unary::ThresholdedRelu { alpha: c.float_or("alpha", 1.0)? }),
    binary!("Add", Add),
    binary!("And", And),
    binary!("BitwiseAnd", And),
    binary!("BitwiseOr", Or),
    binary!("BitwiseXor", Xor),
    binary!("Div", Div),
    binary!("Equal", Equal),
    binary!("Greater", Greater),
    binary!("GreaterOrEqual", GreaterOrEqual),
    binary!("Less", Less),
    binary!("LessOrEqual", LessOrEqual),
    binary!("Mul", Mul),
    binary!("Or", Or),
    binary!("Pow", Pow),
    binary!("Sub", Sub),
    binary!("Xor", Xor),
    ("BitShift", shift, ""),
    ("Cast", cast, ""),
    ("CastLike", cast_like, ""),
    ("Clip", clip, ""),
    ("GeGLU", |c| gated(c, gelu), ""),
    ("Gelu", gelu, ""),
    ("Max", |c| fold(c, Binary::Max), ""),
    ("Mean", mean, ""),
    ("Min", |c| fold(c, Binary::Min), ""),
    ("Mod", remainder, ""),
    ("PRelu", prelu, ""),
    ("Sum", |c| fold(c, Binary::Add), ""),
    ("SwiGLU", |c| gated(c, swish), ""),
    ("Swish", swish, ""),
    ("Where", select, ""),
];

fn combine(c: &mut Call, function: Binary) -> Built {
    let [a, b] = c.inputs()?;
    c.binary(function, a, b)
}

fn fold(c: &mut Call, function: Binary) -> Built {
    let inputs = c.all_inputs()?;
    inputs[1..].iter().try_fold(inputs[0], |a, &b| c.binary(function, a, b))
}

fn mean(c: &mut Call) -> Built {
    let (sum, count) = (fold(c, Binary::Add)?, c.all_inputs()?.len());
    c.with_scalar(Binary::Div, sum, count)
}

fn remainder(c: &mut Call) -> Built {
    let function = if c.flag("fmod", false)? { Binary::Fmod } else { Binary::Mod };
    combine(c, function)
}

fn shift(c: &mut Call) -> Built {
    match c.text("direction")? {
        Some("LEFT") => combine(c, Binary::ShiftLeft),
        Some("RIGHT") => combine(c, Binary::ShiftRight),
        _ => Err("its direction is neither LEFT nor RIGHT".into()),
    }
}

fn prelu(c: &mut Call) -> Built {
    let [_, slope] = c.inputs()?;
    ensure!(c.opset >= 7 || c.len(slope) == 1, "export it with opset 9 or later");
    combine(c, Binary::Prelu)
}

fn swish(c: &mut Call) -> Built {
    let (x, alpha) = (c.input(0)?, c.float_or("alpha", 1.0)?);
    let scaled = if alpha == 1.0 { x } else { c.with_scalar(Binary::Mul, x, alpha)? };
    let gate = c.unary(Unary::Sigmoid, scaled)?;
    c.binary(Binary::Mul, x, gate)
}

fn gelu(c: &mut Call) -> Built {
    let (x, approximate) = (c.input(0)?, c.text("approximate")? == Some("tanh"));
    c.unary(Unary::Gelu { approximate }, x)
}

fn gated(c: &mut Call, activation: super::Define) -> Built {
    let (gate, value) = (activation(c)?, c.input(1)?);
    c.binary(Binary::Mul, gate, value)
}

fn select(c: &mut Call) -> Built {
    let [condition, a, b] = c.inputs()?;
    c.select(condition, a, b)
}

fn cast(c: &mut Call) -> Built {
    let dtype = DType::from_onnx(c.int("to")?.unwrap_or(0))?;
    convert(c, dtype)
}

fn cast_like(c: &mut Call) -> Built {
    let dtype = c.dtype(c.input(1)?);
    convert(c, dtype)
}

fn convert(c: &mut Call, dtype: DType) -> Built {
    // These two concern only 8-bit floats.
    c.attribute("saturate");
    c.attribute("round_mode");
    let x = c.input(0)?;
    c.cast(x, dtype)
}

fn clip(c: &mut Call) -> Built {
    let mut x = c.input(0)?;
    let narrow = c.dtype(x).is_float() && c.dtype(x) != DType::Float64;
    let bound = |c: &Call, position, name, default| -> Result<Option<f32>, String> {
        let Some(bound) = c.optional(position) else { return c.float_or(name, default).map(Some) };
        let known = c.known(bound).filter(|_| narrow && c.len(bound) == 1);
        Ok(known.map(|tensor| tensor.view().get(0).real() as f32))
    };
    let (min, max) = (bound(c, 1, "min", f32::NEG_INFINITY)?, bound(c, 2, "max", f32::INFINITY)?);
    if let (Some(min), Some(max), true) = (min, max, c.dtype(x).is_float()) {
        return c.unary(Unary::Clamp { min, max }, x);
    }
    for (position, function) in [(1, Binary::Max), (2, Binary::Min)] {
        if let Some(bound) = c.optional(position) {
            x = c.binary(function, x, bound)?;
        }
    }
    Ok(x)
}
