//! How a result becomes its output: a fused activation, and TFLite's own rounding.
//!
//! Rounding that differs by one step now and then adds up over the layers, so sums and products
//! follow TFLite's reference kernels to the bit.

use cloister_graph::{DType, Quantization};

use super::flatbuffer::Read;
use super::tensors::{Form, Tensor};
use super::{Call, Translation};

/// A multiplier in units of 2^-31, from a half to one, and a shift to the left.
pub(super) type Factor = (i64, i64);

pub(super) fn factor(real: f64) -> Factor {
    if !real.is_normal() {
        return (0, 0);
    }
    let shift = ((real.to_bits() >> 52) & 0x7ff) as i64 - 1022;
    match (real * 2_f64.powi(31 - shift as i32)).round() as i64 {
        _ if shift < -31 => (0, 0),
        0x8000_0000 => (1 << 30, shift + 1),
        multiplier => (multiplier, shift),
    }
}

/// The bounds that the fused activation in field `number` sets.
pub(super) fn bounds(call: &Call, number: u16) -> Read<Option<[f32; 2]>> {
    match call.options.value(number, 0_u8)? {
        0 => Ok(None),
        1 => Ok(Some([0.0, f32::INFINITY])),
        2 => Ok(Some([-1.0, 1.0])),
        3 => Ok(Some([0.0, 6.0])),
        other => Err(format!("fused activation {other} is not supported")),
    }
}

impl Translation {
    /// `x` less its zero point, as floats.
    pub(super) fn steps(&mut self, x: &Tensor, form: Form) -> Read<String> {
        self.real(&Tensor { scales: [1.0].into(), ..x.clone() }, form)
    }

    /// `int32` times `factors`: one, or one for each entry of an axis that `trailing` axes follow.
    pub(super) fn rescale(&mut self, x: &str, factors: &[Factor], trailing: usize) -> String {
        let shape = if factors.len() == 1 {
            vec![]
        } else {
            [&[factors.len()][..], &vec![1; trailing]].concat()
        };
        let multipliers =
            self.out.constant(DType::Int32, &shape, factors.iter().map(|factor| factor.0));
        let shifts = self.out.constant(DType::Int32, &shape, factors.iter().map(|factor| factor.1));
        self.out.node("cloister:Rescale", &[x, &multipliers, &shifts])
    }

    /// `output`, from `int32` sums that `factors` turn into its steps.
    pub(super) fn finish_sums(
        &mut self,
        sums: &str,
        (factors, trailing): (&[Factor], usize),
        output: &Tensor,
        bounds: Option<[f32; 2]>,
    ) -> Read<String> {
        let steps = self.rescale(sums, factors, trailing);
        let steps = self.out.cast(&steps, DType::Float32);
        self.finish_steps(steps, output, bounds)
    }

    /// `output`, from `int32` sums times `scales` in double precision, which is rounded once.
    /// There is one scale, or one for each entry of the last axis.
    pub(super) fn finish_sums_once(
        &mut self,
        sums: &str,
        scales: &[f64],
        output: &Tensor,
        bounds: Option<[f32; 2]>,
    ) -> Read<String> {
        let (sums, scales) =
            (self.out.cast(sums, DType::Float64), self.list(DType::Float64, scales));
        // `int(p + p) - int(p)` takes halves away from zero. The engine runs it all as one step.
        let product = self.out.node("Mul", &[&sums, &scales]);
        let doubled = self.out.node("Add", &[&product, &product]);
        let [doubled, whole] = [doubled, product].map(|x| self.out.cast(&x, DType::Int32));
        let steps = self.out.node("Sub", &[&doubled, &whole]);
        let steps = self.out.cast(&steps, DType::Float32);
        self.finish_steps(steps, output, bounds)
    }

    /// `output`, from floats that count its steps from its zero point.
    pub(super) fn finish_steps(
        &mut self,
        mut steps: String,
        output: &Tensor,
        bounds: Option<[f32; 2]>,
    ) -> Read<String> {
        let Quantization { scale, zero_point } =
            output.quantization().ok_or("its result is not quantized")?;
        if let Some(bounds) = bounds {
            steps =
                self.out.with_floats("Clip", &steps, &bounds.map(|bound| (bound / scale).round()));
        }
        let (one, zero) =
            (self.list(DType::Float32, &[1.0]), self.list(output.dtype, &[i64::from(zero_point)]));
        Ok(self.out.node("QuantizeLinear", &[&steps, &one, &zero]))
    }

    /// `output`, from the numbers that it stands for.
    pub(super) fn finish(
        &mut self,
        x: String,
        output: &Tensor,
        bounds: Option<[f32; 2]>,
    ) -> Read<String> {
        let Some(Quantization { scale, .. }) = output.quantization() else {
            return Ok(bounds.map_or(x.clone(), |bounds| self.out.with_floats("Clip", &x, &bounds)));
        };
        // TFLite rounds halves away from zero, and ONNX to even.
        let steps = self.out.with_floats("Div", &x, &[scale]);
        let (sign, size) = (self.out.node("Sign", &[&steps]), self.out.node("Abs", &[&steps]));
        let size = self.out.with_floats("Add", &size, &[0.5_f32.next_down()]);
        let size = self.out.node("Floor", &[&size]);
        let steps = self.out.node("Mul", &[&sign, &size]);
        self.finish_steps(steps, output, bounds)
    }
}
