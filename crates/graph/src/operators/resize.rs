//! Resizing, one axis at a time: a weighted sum of a few look-ups in small tables.

use super::{Call, Operator};
use crate::builder::Built;
use crate::error::{Problem, ensure};
use crate::shape::{self, length};
use crate::{Binary, DType, Scalar, Unary, ValueId};

const FIXED: &str = "sizes and scales may depend on input shapes, not on input values; no cropping";

pub(super) const OPERATORS: &[Operator] = &[("Resize", resize, FIXED), ("Upsample", resize, FIXED)];

/// The most input entries that one output entry may blend. Only antialiasing takes more than four.
const MAX_TAPS: f64 = 1024.0;
/// As in ONNX Runtime, a position this near to a half is a tie.
const TIE_TOLERANCE: f32 = 1e-6;

struct Method<'a> {
    mode: &'a str,
    coordinates: &'a str,
    rounding: &'a str,
    cubic: f64,
    antialias: bool,
    exclude_outside: bool,
}

struct AxisResize {
    axis: usize,
    from: usize,
    to: usize,
    scale: f32,
}

fn resize(c: &mut Call) -> Built {
    let mut x = c.input(0)?;
    let is_old = c.opset < 11;
    let method = Method {
        mode: c.text("mode")?.unwrap_or("nearest"),
        coordinates: c.text("coordinate_transformation_mode")?.unwrap_or(if is_old {
            "asymmetric"
        } else {
            "half_pixel"
        }),
        rounding: c.text("nearest_mode")?.unwrap_or(if is_old {
            "inward"
        } else {
            "round_prefer_floor"
        }),
        cubic: c.float_or("cubic_coeff_a", -0.75)?.into(),
        antialias: c.flag("antialias", false)?,
        exclude_outside: c.flag("exclude_outside", false)?,
    };
    // This attribute affects only cropping, which is not supported.
    c.attribute("extrapolation_value");
    let mut stretches = stretches(c, x)?;
    // As in ONNX Runtime, scales that leave the whole shape as it is do nothing.
    let is_resized = stretches.iter().any(|stretch| stretch.from != stretch.to);
    stretches.retain(|stretch| is_resized && (stretch.scale != 1.0 || stretch.from != stretch.to));
    // The last axis is the slowest to look up, so it is done while the tensor is smallest.
    stretches
        .sort_by_key(|s| if s.to > s.from { (1, -(s.axis as i64)) } else { (0, s.axis as i64) });
    let dtype = c.dtype(x);
    let blends = method.mode != "nearest" && !dtype.is_float();
    if blends {
        x = c.cast(x, DType::Float32)?;
    }
    for stretch in &stretches {
        ensure!(stretch.from > 0, "its input is empty");
        x = match method.mode {
            "nearest" => nearest(c, x, &method, stretch)?,
            "linear" | "bilinear" | "cubic" => blend(c, x, &method, stretch)?,
            other => return Err(format!("mode {other:?} is unknown")),
        };
    }
    if blends {
        let [min, max] = dtype.range().map(|bound| bound.real() as f32);
        x = c.unary(Unary::Quantize { zero: 0.0, min, max }, x)?;
    }
    c.cast(x, dtype)
}

fn stretches(c: &Call, x: ValueId) -> Result<Vec<AxisResize>, Problem> {
    let shape = c.shape(x);
    let axes = c
        .ints("axes")?
        .map_or(Ok((0..shape.len()).collect()), |axes| shape::axes(axes, shape.len()))?;
    let scales: Vec<f32> = match c.floats("scales")? {
        Some(scales) => scales.to_vec(),
        None => {
            let given = c.constant_input(if c.opset < 11 { 1 } else { 2 })?.unwrap_or_default();
            given.into_iter().map(|scale| scale.real() as f32).collect()
        }
    };
    let sizes: Vec<Scalar> = c.constant_input(3)?.unwrap_or_default();
    ensure!(
        scales.len() + sizes.len() == axes.len() && scales.len() * sizes.len() == 0,
        "it needs a scale or a size for each axis"
    );
    let ratio = |index: usize| sizes[index].real() as f32 / shape[axes[index]] as f32;
    let common = match c.text("keep_aspect_ratio_policy")?.unwrap_or("stretch") {
        "stretch" => None,
        "not_larger" => (0..sizes.len()).map(ratio).reduce(f32::min),
        "not_smaller" => (0..sizes.len()).map(ratio).reduce(f32::max),
        other => return Err(format!("policy {other:?} is unknown")),
    };
    let stretch = |(index, &axis): (usize, &usize)| {
        let from = shape[axis];
        let (scale, to) = match (scales.get(index), common) {
            (Some(&scale), _) => (scale, (scale * from as f32) as i64),
            (None, Some(scale)) => (scale, (scale * from as f32).round() as i64),
            (None, None) if from == 0 => (1.0, sizes[index].whole() as i64),
            (None, None) => (ratio(index), sizes[index].whole() as i64),
        };
        ensure!(scale > 0.0 && scale.is_finite(), "its scale along axis {axis} is {scale}");
        Ok(AxisResize { axis, from, to: length(to)?, scale })
    };
    axes.iter().enumerate().map(stretch).collect()
}

/// Where each output entry lies in the input.
///
/// Rounding errors decide on which side of a tie a position falls, so each formula has the
/// precision and the order of operations that it has in ONNX Runtime.
fn centres(
    method: &Method,
    stretch: &AxisResize,
) -> Result<impl Fn(usize) -> f64 + use<>, Problem> {
    let centre: fn(f32, [f32; 3]) -> f32 = match method.coordinates {
        "pytorch_half_pixel" | "align_corners" if stretch.to == 1 => |_, _| 0.0,
        "half_pixel" | "pytorch_half_pixel" => |at, [.., scale]| (at + 0.5) / scale - 0.5,
        "half_pixel_symmetric" => |at, [from, to, scale]| {
            let offset = from / 2.0 * (1.0 - to / (scale * from));
            (f64::from(offset) + (f64::from(at) + 0.5) / f64::from(scale) - 0.5) as f32
        },
        "tf_half_pixel_for_nn" => |at, [.., scale]| (at + 0.5) / scale,
        "asymmetric" => |at, [.., scale]| at / scale,
        "align_corners" => |at, [from, to, _]| at * (from - 1.0) / (to - 1.0),
        other => return Err(format!("coordinate_transformation_mode {other:?} is not supported")),
    };
    let sizes = [stretch.from as f32, stretch.to as f32, stretch.scale];
    Ok(move |at: usize| f64::from(centre(at as f32, sizes)))
}

fn is_tie(at: f64) -> bool {
    ((at - at.floor()) as f32 - 0.5).abs() <= TIE_TOLERANCE
}

fn nearest(c: &mut Call, x: ValueId, method: &Method, stretch: &AxisResize) -> Built {
    let &AxisResize { axis, from, to, scale } = stretch;
    let round: fn(f64) -> f64 = match method.rounding {
        "round_prefer_floor" => |at| if is_tie(at) { at.floor() } else { at.round() },
        "round_prefer_ceil" => |at| if is_tie(at) { at.ceil() } else { at.round() },
        "inward" if scale < 1.0 => f64::ceil,
        "floor" | "inward" => f64::floor,
        "ceil" => f64::ceil,
        other => return Err(format!("nearest_mode {other:?} is unknown")),
    };
    let centre = centres(method, stretch)?;
    let source = |at| (round(centre(at)) as usize).min(from - 1);
    let times = to / from;
    // Source indices never decrease, so checking both ends of each run is enough.
    let repeats = |run: usize| source(run * times) == run && source(run * times + times - 1) == run;
    if times > 0 && to == from * times && from <= 1 << 20 && (0..from).all(repeats) {
        return c.repeat(x, axis, times);
    }
    let indices = c.vector(DType::Int32, (0..to).map(source))?;
    c.gather(x, axis, indices)
}

fn blend(c: &mut Call, x: ValueId, method: &Method, stretch: &AxisResize) -> Built {
    let &AxisResize { axis, from, to, scale } = stretch;
    let zoom = if method.antialias { f64::from(scale.min(1.0)) } else { 1.0 };
    let reach = (if method.mode == "cubic" { 2.0 } else { 1.0 } / zoom).ceil();
    ensure!(2.0 * reach <= MAX_TAPS, "it shrinks too much at once; resize in two steps");
    let (centre, taps) = (centres(method, stretch)?, 0..2 * reach as usize);
    let tap = |at: usize, tap: usize| {
        let position = centre(at).floor() + 1.0 - reach + tap as f64;
        let (distance, a) = ((position - centre(at)).abs() * zoom, method.cubic);
        let weight = match method.mode {
            _ if method.exclude_outside && !(0.0..from as f64).contains(&position) => 0.0,
            "cubic" if distance <= 1.0 => {
                ((a + 2.0) * distance - a - 3.0) * distance * distance + 1.0
            }
            "cubic" if distance < 2.0 => a * (((distance - 5.0) * distance + 8.0) * distance - 4.0),
            _ => (1.0 - distance).max(0.0),
        };
        ((position as usize).min(from - 1), weight)
    };
    let mut indices = Vec::new();
    for which in taps.clone() {
        indices.push(c.vector(DType::Int32, (0..to).map(|at| tap(at, which).0))?);
    }
    let totals: Vec<f64> =
        (0..to).map(|at| taps.clone().map(|which| tap(at, which).1).sum()).collect();
    let (dtype, rank, mut sum) = (c.dtype(x), c.rank(x), None);
    for (which, indices) in indices.into_iter().enumerate() {
        let weights = c.vector(dtype, (0..to).map(|at| tap(at, which).1 / totals[at]))?;
        let (picked, weights) = (c.gather(x, axis, indices)?, c.along(weights, axis, rank)?);
        let term = c.binary(Binary::Mul, picked, weights)?;
        sum = Some(sum.map_or(Ok(term), |sum| c.binary(Binary::Add, sum, term))?);
    }
    Ok(sum.expect("there are at least two taps"))
}
