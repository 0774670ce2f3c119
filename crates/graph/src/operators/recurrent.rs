//! Recurrent layers.

use super::{Call, Operator};
use crate::builder::{Built, RecurrentOperands};
use crate::error::{Problem, ensure};
use crate::{Binary, Cell, DType, Recurrent, Unary, ValueId};

const LIMITS: &str = "no float64; the activations are Sigmoid, Tanh, Relu, LeakyRelu, HardSigmoid \
                      and an Affine that changes nothing";

pub(super) const OPERATORS: &[Operator] = &[
    ("GRU", gru, LIMITS),
    ("LSTM", lstm, LIMITS),
    ("RNN", rnn, LIMITS),
    ("ReverseSequence", reverse_sequence, ""),
    (
        "com.microsoft:DynamicQuantizeLSTM",
        quantized_lstm,
        "its inputs and states are not rounded to 8 bits",
    ),
];

/// The positions of the inputs after the sequence and the two weights.
const BIAS: usize = 3;
const LENGTHS: usize = 4;
const STATES: usize = 5;
const PEEPHOLES: usize = 7;

fn rnn(c: &mut Call) -> Built {
    layer(c, Cell::Rnn, [c.input(1)?, c.input(2)?])
}

fn gru(c: &mut Call) -> Built {
    let cell = Cell::Gru { linear_before_reset: c.flag("linear_before_reset", false)? };
    layer(c, cell, [c.input(1)?, c.input(2)?])
}

fn lstm(c: &mut Call) -> Built {
    layer(
        c,
        Cell::Lstm { input_forget: c.flag("input_forget", false)? },
        [c.input(1)?, c.input(2)?],
    )
}

/// Its weights are `[directions, depth, outputs]`, with a scale for each direction or each output.
fn quantized_lstm(c: &mut Call) -> Built {
    let mut dequantized = |position: usize| {
        let weights = c.input(1 + position)?;
        let mut parameter = |at: usize| {
            let given = c.input(PEEPHOLES + 1 + 2 * position + at)?;
            let shape = c.shape(given);
            ensure!(matches!(shape.len(), 1 | 2), "a scale or zero point has the shape {shape:?}");
            c.reshape(given, &[shape[0], 1, shape.get(1).copied().unwrap_or(1)])
        };
        let (scale, zero) = (parameter(0)?, parameter(1)?);
        let floats = c.dequantize(weights, scale, Some(zero))?;
        c.transpose(floats, &[0, 2, 1])
    };
    let weights = [dequantized(0)?, dequantized(1)?];
    layer(c, Cell::Lstm { input_forget: c.flag("input_forget", false)? }, weights)
}

fn reverse_sequence(c: &mut Call) -> Built {
    let [x, lengths] = c.inputs()?;
    let (shape, axes) = (c.shape(x), (c.int("time_axis")?, c.int("batch_axis")?));
    let (time, batch) = match (axes.0.unwrap_or(0), axes.1.unwrap_or(1)) {
        (0, 1) if shape.len() > 1 => (0, 1),
        (1, 0) if shape.len() > 1 => (1, 0),
        _ => return Err("its time_axis and batch_axis are not its first two axes".into()),
    };
    ensure!(
        c.dtype(lengths).is_integer() && c.shape(lengths) == [shape[batch]],
        "its sequence_lens is not an integer for each of {} sequences",
        shape[batch]
    );
    let lengths = checked_lengths(c, lengths, shape[time])?;
    let lengths = c.along(lengths, batch, 2)?;
    let mut at = [c.positions(&shape[..2], 0)?, c.positions(&shape[..2], 1)?];
    let last = c.with_scalar(Binary::Sub, lengths, 1_i64)?;
    let (is_inside, mirrored) =
        (c.binary(Binary::Less, at[time], lengths)?, c.binary(Binary::Sub, last, at[time])?);
    at[time] = c.select(is_inside, mirrored, at[time])?;
    let offsets = c.offsets(&shape[..2], &at)?;
    let rows = c.reshape(x, &[&[shape[0] * shape[1]], &shape[2..]].concat())?;
    c.gather(rows, 0, offsets)
}

fn layer(c: &mut Call, cell: Cell, [w, r]: [ValueId; 2]) -> Built {
    // Before opset 7, this attribute says whether the first output is wanted.
    c.attribute("output_sequence");
    let (directions, is_batch_first) = (directions(c, cell)?, c.flag("layout", false)?);
    let (x, count) = (c.input(0)?, directions.len());
    let dtype = c.dtype(x);
    ensure!(
        dtype.is_float() && dtype != DType::Float64,
        "it is not supported for {dtype}; export the model in float32"
    );
    let (&[_, _, features], &[_, _, hidden @ (1..)]) = (&c.shape(x)[..], &c.shape(r)[..]) else {
        return Err("its input and its recurrent weights need three axes each".into());
    };
    let stated = c.int("hidden_size")?.unwrap_or(hidden as i64);
    ensure!(stated == hidden as i64, "its hidden_size is {stated}, but its weights have {hidden}");
    let swapped = |c: &mut Call, x| if is_batch_first { c.transpose(x, &[1, 0, 2]) } else { Ok(x) };
    let x = swapped(c, x)?;
    let (steps, batch, width) = (c.shape(x)[0], c.shape(x)[1], cell.gates() * hidden);

    let state = if is_batch_first { [batch, count, hidden] } else { [count, batch, hidden] };
    let mut expected = vec![
        ("W", Some(w), vec![count, width, features]),
        ("R", Some(r), vec![count, width, hidden]),
        ("B", c.optional(BIAS), vec![count, 2 * width]),
        ("initial_h", c.optional(STATES), state.to_vec()),
    ];
    if let Cell::Lstm { .. } = cell {
        expected.push(("initial_c", c.optional(STATES + 1), state.to_vec()));
        expected.push(("P", c.optional(PEEPHOLES), vec![count, 3 * hidden]));
    }
    for (name, given, shape) in expected {
        let found = given.map(|x| (c.dtype(x), c.shape(x))).unwrap_or((dtype, shape.clone()));
        ensure!(
            found == (dtype, shape.clone()),
            "its input {name} is {} {:?}, but must be {dtype} {shape:?}",
            found.0,
            found.1
        );
    }

    let (x, mask) = (c.cast(x, DType::Float32)?, mask(c, steps, batch)?);
    let zero = c.scalar(x, 0.0)?;
    let (mut outputs, mut lasts) = (Vec::new(), Vec::new());
    for (index, settings) in directions.into_iter().enumerate() {
        let mut initial = |nth| match c.optional(STATES + nth) {
            None => c.expand(zero, &[1, batch, hidden]),
            Some(given) => {
                let given = swapped(c, given)?;
                let own = c.slice(given, 0, index, 1, 1)?;
                c.cast(own, DType::Float32)
            }
        };
        let initial: Vec<_> = (0..cell.states()).map(&mut initial).collect::<Result<_, _>>()?;
        let (bias, vectors) = vectors(c, cell, index, hidden)?;
        let operands = RecurrentOperands {
            x,
            input_weights: c.direction_weights(w, index)?,
            bias,
            recurrent_weights: c.direction_weights(r, index)?,
            state: c.concat(&initial, 0)?,
            vectors,
            mask,
        };
        let [all, mut last] = c.recur(settings, operands)?;
        // As in ONNX Runtime, an empty sequence ends in zeros, whatever its initial state.
        if let Some(mask) = mask {
            let is_begun = c.slice(mask, 0, 0, 1, 1)?;
            let is_begun = c.reshape(is_begun, &[batch, 1])?;
            last = c.select(is_begun, last, zero)?;
        }
        outputs.push(c.reshape(all, &[steps, 1, batch, hidden])?);
        lasts.push(last);
    }
    for nth in 0..cell.states() {
        let parts = lasts.iter().map(|&last| c.slice(last, 0, nth, 1, 1));
        let parts: Vec<_> = parts.collect::<Result<_, _>>()?;
        let joined = c.concat(&parts, 0)?;
        let joined = swapped(c, joined)?;
        let joined = c.cast(joined, dtype)?;
        c.extra_outputs.push(joined);
    }
    let all = c.concat(&outputs, 1)?;
    let all = if is_batch_first { c.transpose(all, &[2, 0, 1, 3])? } else { all };
    c.cast(all, dtype)
}

/// The settings of each direction.
fn directions(c: &Call, cell: Cell) -> Result<Vec<Recurrent>, Problem> {
    let reversed: &[bool] = match c.text("direction")?.unwrap_or("forward") {
        "forward" => &[false],
        "reverse" => &[true],
        "bidirectional" => &[false, true],
        other => return Err(format!("direction {other:?} is not supported")),
    };
    let clip = c.float_or("clip", f32::INFINITY)?;
    ensure!(clip > 0.0, "its clip is not positive");
    let usual: &[Unary] = match cell {
        Cell::Rnn => &[Unary::Tanh],
        Cell::Gru { .. } => &[Unary::Sigmoid, Unary::Tanh],
        Cell::Lstm { .. } => &[Unary::Sigmoid, Unary::Tanh, Unary::Tanh],
    };
    let needed = usual.len() * reversed.len();
    let functions = activations(c)?.unwrap_or_else(|| usual.repeat(reversed.len()));
    // The schema's default for an RNN lists two, whatever its direction.
    ensure!(
        functions.len() == needed || (cell == Cell::Rnn && functions.len() == 2),
        "it lists {} activations, but needs {needed}",
        functions.len()
    );
    let settings = |(&is_reversed, own): (&bool, &[Unary])| {
        let activations = std::array::from_fn(|nth| own[nth.min(own.len() - 1)]);
        Recurrent { cell, activations, clip, is_reversed }
    };
    Ok(reversed.iter().zip(functions.chunks(usual.len())).map(settings).collect())
}

/// The listed activations. Each that has parameters takes the next alpha or beta.
fn activations(c: &Call) -> Result<Option<Vec<Unary>>, Problem> {
    let mut alphas = c.floats("activation_alpha")?.unwrap_or_default().iter().copied();
    let mut betas = c.floats("activation_beta")?.unwrap_or_default().iter().copied();
    let function = |name: &String| {
        let (mut alpha, mut beta) =
            (|usual| alphas.next().unwrap_or(usual), |usual| betas.next().unwrap_or(usual));
        Ok(match &name.to_ascii_lowercase()[..] {
            "sigmoid" => Unary::Sigmoid,
            "tanh" => Unary::Tanh,
            "relu" => Unary::Clamp { min: 0.0, max: f32::INFINITY },
            "leakyrelu" => Unary::LeakyRelu { alpha: alpha(0.01) },
            "hardsigmoid" => Unary::HardSigmoid { alpha: alpha(0.2), beta: beta(0.5) },
            "affine" if (alpha(1.0), beta(0.0)) == (1.0, 0.0) => Unary::LeakyRelu { alpha: 1.0 },
            _ => {
                return Err(format!(
                    "activation {name:?} is not supported; use Sigmoid, Tanh, Relu, LeakyRelu or \
                     HardSigmoid"
                ));
            }
        })
    };
    c.texts("activations")?.map(|names| names.iter().map(function).collect()).transpose()
}

/// Whether each sequence has an element at each step, unless all are known to be whole.
fn mask(c: &mut Call, steps: usize, batch: usize) -> Result<Option<ValueId>, Problem> {
    let Some(lengths) = c.optional(LENGTHS) else { return Ok(None) };
    ensure!(
        c.dtype(lengths).is_integer() && c.shape(lengths) == [batch],
        "its sequence_lens is not an integer for each of {batch} sequences"
    );
    let known = c.known(lengths).map(|lengths| lengths.view());
    if steps == 0 || known.is_some_and(|it| it.values().all(|len| len.whole() == steps as i128)) {
        return Ok(None);
    }
    let (lengths, times) = (checked_lengths(c, lengths, steps)?, c.positions(&[steps, batch], 0)?);
    c.binary(Binary::Less, times, lengths).map(Some)
}

/// `lengths` as `int64`. One that is negative or over `steps` is a fault.
fn checked_lengths(c: &mut Call, lengths: ValueId, steps: usize) -> Built {
    let lengths = c.cast(lengths, DType::Int64)?;
    let (is_negative, beyond) = (c.with_scalar(Binary::Less, lengths, 0_i64)?, c.int64(steps + 1)?);
    let lengths = c.select(is_negative, beyond, lengths)?;
    c.binary(Binary::Index, lengths, beyond)
}

/// For direction `index`: the bias of the inputs' products, and the vectors of the recurrence.
fn vectors(
    c: &mut Call,
    cell: Cell,
    index: usize,
    hidden: usize,
) -> Result<(Option<ValueId>, ValueId), Problem> {
    let part = |c: &mut Call, list: ValueId, first: usize, len: usize| {
        let (start, flat) = (index * c.shape(list)[1] + first, c.len(list));
        let flat = c.reshape(list, &[flat])?;
        let own = c.slice(flat, 0, start, 1, len)?;
        c.cast(own, DType::Float32)
    };
    let width = cell.gates() * hidden;
    // This much of the recurrent bias is multiplied by the reset gate, and so is kept apart.
    let apart = if cell == (Cell::Gru { linear_before_reset: true }) { hidden } else { 0 };
    let zero = c.vector(DType::Float32, [0.0].into_iter())?;
    let (mut bias, mut vectors) = (None, c.expand(zero, &[apart])?);
    if let Some(given) = c.optional(BIAS) {
        let (own, shared) = (part(c, given, 0, width)?, part(c, given, width, width - apart)?);
        let shared = c.concat(&[shared, vectors], 0)?;
        bias = Some(c.binary(Binary::Add, own, shared)?);
        vectors = part(c, given, 2 * width - apart, apart)?;
    }
    if let (Cell::Lstm { .. }, Some(peepholes)) = (cell, c.optional(PEEPHOLES)) {
        vectors = part(c, peepholes, 0, 3 * hidden)?;
    }
    Ok((bias, vectors))
}
