//! Generates small graphs from bytes. Most of them are invalid, but close to valid.

use std::sync::LazyLock;

use cloister_graph::{Attribute, Constant, DType, Data, Dim, Layout, Model, Node, Port, Tensor};

const NUMBERS: &[i64] =
    &[0, 1, 1, 1, 2, 2, 3, -1, -1, -2, 4, 17, 1 << 20, 1 << 31, i64::MAX, i64::MIN];
const LENS: &[usize] = &[1, 1, 1, 2, 2, 2, 2, 3, 4, 0, 16, 17];

/// The attributes that take strings, each with the values to try.
const TEXTS: &[(&str, &[&str])] = &[
    ("auto_pad", &["SAME_UPPER", "SAME_LOWER", "VALID"]),
    ("coordinate_transformation_mode", &["align_corners", "asymmetric", "half_pixel_symmetric"]),
    ("direction", &["LEFT", "RIGHT"]),
    ("equation", &["ab,bc", "...a,...a->...", "abc->ca", "a...,b->b...", ",a", "ab,ab,b->"]),
    ("keep_aspect_ratio_policy", &["not_larger", "not_smaller"]),
    ("mode", &["linear", "cubic", "nearest", "reflect", "edge", "wrap", "CRD"]),
    ("padding_mode", &["border"]),
    ("reduction", &["add", "max"]),
];
const INTEGERS: &[&str] = &[
    "align_corners",
    "antialias",
    "axis",
    "batch_dims",
    "block_size",
    "blocksize",
    "ceil_mode",
    "exclusive",
    "fmod",
    "group",
    "interleaved",
    "is_causal",
    "k",
    "keepdims",
    "kv_num_heads",
    "num_groups",
    "num_heads",
    "p",
    "q_num_heads",
    "reverse",
    "rotary_embedding_dim",
    "size",
    "start",
    "to",
    "transA",
    "transB",
];
const LISTS: &[&str] = &[
    "axes",
    "dilations",
    "ends",
    "kernel_shape",
    "output_padding",
    "output_shape",
    "pads",
    "perm",
    "shape",
    "split",
    "starts",
    "strides",
];

/// A source of choices that cycles through the fuzzer's bytes.
struct Choices<'a>(std::iter::Cycle<std::slice::Iter<'a, u8>>);

impl Choices<'_> {
    fn below(&mut self, limit: usize) -> usize {
        usize::from(*self.0.next().unwrap_or(&0)) % limit
    }

    fn pick<T: Clone>(&mut self, options: &[T]) -> T {
        options[self.below(options.len())].clone()
    }

    fn several<T: Clone>(&mut self, options: &[T]) -> Vec<T> {
        (0..self.pick(&[0, 1, 1, 2, 2, 3, 4, 4, 4, 5])).map(|_| self.pick(options)).collect()
    }

    fn attribute(&mut self) -> (String, Attribute) {
        let (name, value) = match self.below(5) {
            0 => {
                let (name, words) = self.pick(TEXTS);
                (name, Attribute::Text(self.pick(words).into()))
            }
            1 | 2 => (self.pick(INTEGERS), Attribute::Int(self.pick(NUMBERS))),
            _ => (self.pick(LISTS), Attribute::Ints(self.several(NUMBERS))),
        };
        (name.into(), value)
    }
}

pub(crate) fn model(data: &[u8]) -> Model {
    static OPERATORS: LazyLock<Vec<&str>> =
        LazyLock::new(|| cloister_graph::operator_names().collect());
    let mut choices = Choices(data.iter().cycle());
    let mut model = Model { opset: choices.pick(&[9, 13, 21, 29]), ..Model::default() };
    let usual =
        choices.pick(&[DType::Float32, DType::Float32, DType::Uint8, DType::Float16, DType::Int32]);
    let (mut names, mut shape, mut sections) = (vec![String::new()], choices.several(LENS), 0..);
    for position in 0..1 + choices.below(3) {
        let mut inputs = Vec::new();
        for operand in 0..choices.pick(&[1, 1, 2, 2, 2, 3, 3, 4, 6, 8]) {
            let name = format!("v{position}.{operand}");
            let any = choices.pick(&DType::ALL);
            let dtype =
                choices.pick(&[usual, usual, usual, usual, DType::Float32, DType::Int64, any]);
            let other = choices.several(LENS);
            shape = choices.pick(&[shape.clone(), shape, other]);
            let inline = |dtype, shape: Vec<usize>, values: Vec<i64>| {
                let tensor =
                    Tensor::from_values(dtype, shape.clone(), values).expect("they fill it");
                Constant {
                    name: name.clone(),
                    dtype,
                    shape,
                    data: Data::Inline(tensor.bytes().to_vec()),
                }
            };
            match choices.below(8) {
                0 | 1 => {
                    inputs.push(names[names.len() - 1 - choices.below(names.len())].clone());
                    continue;
                }
                2..=4 => model.inputs.push(Port {
                    name: name.clone(),
                    dtype,
                    shape: shape.iter().copied().map(Dim::Fixed).collect(),
                }),
                5 => {
                    let values = choices.several(NUMBERS);
                    model.constants.push(inline(
                        choices.pick(&[DType::Int64, dtype]),
                        vec![values.len()],
                        values,
                    ));
                }
                6 => model.constants.push(inline(dtype, vec![], vec![choices.pick(NUMBERS)])),
                _ => {
                    let layout =
                        choices.pick(&[Layout::Plain, Layout::Panels(0), Layout::Panels(1)]);
                    let data =
                        Data::Section { index: sections.next().expect("it is endless"), layout };
                    model.constants.push(Constant {
                        name: name.clone(),
                        dtype,
                        shape: shape.clone(),
                        data,
                    });
                }
            }
            inputs.push(name.clone());
            names.push(name);
        }
        let outputs: Vec<String> =
            (0..choices.pick(&[1, 1, 1, 1, 1, 2])).map(|at| format!("y{position}.{at}")).collect();
        names.extend(outputs.clone());
        let attributes =
            (0..choices.pick(&[0, 0, 0, 1, 1, 2, 3])).map(|_| choices.attribute()).collect();
        model.nodes.push(Node {
            name: String::new(),
            operator: choices.pick(&OPERATORS).into(),
            inputs,
            outputs,
            attributes,
        });
    }
    model.outputs.push(Port {
        name: names.pop().expect("a node has a result"),
        dtype: usual,
        shape: vec![],
    });
    model
}
