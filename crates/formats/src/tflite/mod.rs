//! TFLite files, translated into ONNX's operators.
//!
//! The numbers of fields and operators are those of TFLite's `schema.fbs`.

mod arithmetic;
mod fixed_point;
mod flatbuffer;
mod movement;
mod names;
mod resize;
mod tensors;
mod windows;

use std::sync::Arc;

use cloister_graph::Port;

use self::flatbuffer::{FlatBuffer, ReadResult, Table};
use self::tensors::{TensorLayout, TfliteTensor};
use crate::imported::{ModelBuilder, SourceFile};
use crate::{Error, ImportedModel};

/// The limit on TFLite operators, each of which becomes several nodes.
const MAX_OPERATORS: usize = 10_000;
const MAX_INPUTS: usize = 256;
/// The limit on quantization scales, counted for each use, since operators may share tensors.
const MAX_SCALES: usize = 4 << 20;
const DEQUANTIZE: i32 = 6;

/// Translates one operator. Returns the name of its result, in the stored type, and its layout.
type Translate = fn(&mut Translator, &OperatorCall) -> ReadResult<(String, TensorLayout)>;

/// Each supported operator's code, name and translation.
const OPERATORS: [&[(i32, &str, Translate)]; 4] =
    [windows::OPERATORS, arithmetic::OPERATORS, movement::OPERATORS, resize::OPERATORS];

struct Translator {
    out: ModelBuilder,
}

struct OperatorCall<'a> {
    inputs: Vec<Option<&'a TfliteTensor>>,
    output: &'a TfliteTensor,
    options: Table<'a>,
}

pub(crate) fn read(source_file: &Arc<SourceFile>) -> Result<ImportedModel, Error> {
    translate(&FlatBuffer::new(source_file.cursor()?, source_file.len), source_file)
        .map_err(|problem| Error::invalid(&source_file.path, problem))
}

fn find(code: i32) -> Option<(&'static str, Translate)> {
    OPERATORS
        .into_iter()
        .flatten()
        .find(|entry| entry.0 == code)
        .map(|&(_, name, define)| (name, define))
}

/// Each operator's code, if all are supported.
fn codes(model: Table, operators: &[Table]) -> ReadResult<Vec<i32>> {
    let (known, mut codes, mut unknown) = (model.tables(1)?, Vec::new(), Vec::new());
    for (position, operator) in operators.iter().enumerate() {
        let entry =
            known.get(operator.value(0, 0_u32)? as usize).ok_or("an operator has no code")?;
        let code = entry.value(3, 0_i32)?.max(entry.value(0, 0_i8)?.into());
        if find(code).is_none() {
            let custom = Some(entry.text(1)?).filter(|name| !name.is_empty());
            let name = custom.unwrap_or_else(|| names::builtin(code));
            unknown.push(format!("operator {position}: {}", name.escape_debug()));
        }
        codes.push(code);
    }
    if !unknown.is_empty() {
        let unknown = unknown.join("\n  ");
        return Err(format!(
            "it has operators that Cloister does not support:\n  {unknown}\nConvert it to ONNX with tf2onnx, and seal that"
        ));
    }
    Ok(codes)
}

fn translate(source: &FlatBuffer, source_file: &Arc<SourceFile>) -> ReadResult<ImportedModel> {
    let model = source.root()?;
    let (graph, buffers) = (*model.tables(2)?.first().ok_or("it has no graph")?, model.tables(4)?);
    let operators = graph.tables(3)?;
    if operators.len() > MAX_OPERATORS {
        return Err(format!("it has over {MAX_OPERATORS} operators"));
    }
    let codes = codes(model, &operators)?;
    let tensor = |(index, table)| {
        TfliteTensor::read(table, &buffers, source_file)
            .map_err(|problem| format!("tensor {index}: {problem}"))
    };
    let mut tensors: Vec<TfliteTensor> =
        graph.tables(0)?.into_iter().enumerate().map(tensor).collect::<ReadResult<_>>()?;
    let count = tensors.len();
    let checked = move |index: i32| {
        usize::try_from(index)
            .ok()
            .filter(|&index| index < count)
            .ok_or_else(|| format!("there is no tensor {index}"))
    };

    let (mut translator, mut scales) = (Translator { out: ModelBuilder::new() }, 0);
    for index in graph.list(1)? {
        let tensor = &mut tensors[checked(index)?];
        tensor.values = [Some(tensor.name.clone()), None];
        let (model, name) = (&mut translator.out.imported.model, tensor.name.clone());
        model.quantization.extend(tensor.quantization().map(|found| (name.clone(), found)));
        model.inputs.push(Port { name, dtype: tensor.dtype, shape: tensor.dims() });
    }
    for (position, (operator, code)) in operators.into_iter().zip(codes).enumerate() {
        let (name, define) = find(code).expect("unknown operators were refused");
        let in_place = |problem| format!("operator {position} ({name}): {problem}");
        let (inputs, outputs) = (operator.list::<i32>(1)?, operator.list::<i32>(2)?);
        let (&[output], 1..=MAX_INPUTS) = (&outputs[..], inputs.len()) else {
            return Err(in_place(format!("it needs one result and 1 to {MAX_INPUTS} inputs")));
        };
        let input = |&index: &i32| {
            (index >= 0).then(|| checked(index).map(|index| &tensors[index])).transpose()
        };
        let (inputs, output) =
            (inputs.iter().map(input).collect::<ReadResult<Vec<_>>>()?, checked(output)?);
        scales += inputs.iter().flatten().map(|x| x.scales.len()).sum::<usize>();
        if scales > MAX_SCALES {
            return Err(format!("it has over {MAX_SCALES} scales"));
        }
        // The weight stays quantized, and each of its users dequantizes it.
        if let (DEQUANTIZE, Some(weight)) = (code, inputs[0].filter(|x| x.data.is_some())) {
            tensors[output] = weight.clone();
            continue;
        }
        translator.out.layer = format!("{}_{position}", name.to_lowercase());
        let call = OperatorCall { inputs, output: &tensors[output], options: operator.table(4)? };
        let (value, layout) = define(&mut translator, &call).map_err(in_place)?;
        tensors[output].values[layout as usize] = Some(value);
    }
    for index in graph.list(2)? {
        let tensor = &tensors[checked(index)?];
        let value = translator.stored(tensor, TensorLayout::Native)?;
        translator.out.output(&tensor.name, &value, tensor.dims());
        let model = &mut translator.out.imported.model;
        model.quantization.extend(tensor.quantization().map(|found| (tensor.name.clone(), found)));
    }
    Ok(translator.out.imported)
}

impl OperatorCall<'_> {
    fn input(&self, position: usize) -> ReadResult<&TfliteTensor> {
        self.optional(position).ok_or_else(|| format!("input {position} is missing"))
    }

    fn optional(&self, position: usize) -> Option<&TfliteTensor> {
        *self.inputs.get(position)?
    }

    /// A short constant list of integers.
    fn integers(&self, position: usize) -> ReadResult<Vec<i64>> {
        let weight = self.input(position)?.data.as_ref().filter(|weight| weight.byte_len() <= 256);
        let tensor =
            weight.ok_or_else(|| format!("input {position} must be a short constant"))?.tensor();
        Ok(tensor
            .map_err(|error| error.to_string())?
            .view()
            .values()
            .map(|x| x.whole() as i64)
            .collect())
    }

    /// The layout to compute in: NCHW if the result is an image and an input is in NCHW already.
    fn layout(&self) -> TensorLayout {
        let is_nchw = self.inputs.iter().flatten().any(|x| x.layout() == TensorLayout::Nchw);
        if is_nchw && self.output.shape.len() == 4 {
            TensorLayout::Nchw
        } else {
            TensorLayout::Native
        }
    }
}
