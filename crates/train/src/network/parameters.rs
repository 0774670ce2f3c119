//! The stored tensors of a graph, and which of them are weights that can be trained.

use std::collections::{HashMap, HashSet};

use cloister_graph::{
    Binary, BlockFormat, Constant, DType, Data, Graph, Layout, Model, Op, Unary, ValueId,
};

pub(crate) struct Parameter {
    /// The section of the sealed model that stores it. An adapter's is beyond the file's.
    pub section: usize,
    pub kind: ParameterKind,
    /// The rows of a matrix or a table, and the floats in each. Any other tensor is one row.
    pub outputs: usize,
    pub depth: usize,
    /// The length of its section.
    pub bytes: usize,
    pub is_trainable: bool,
    /// Weight decay applies to matrices and tables, and not to vectors.
    pub decays: bool,
    /// The values whose sum is its gradient.
    pub terms: Vec<ValueId>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum ParameterKind {
    /// Weights in panels of `float32`.
    Panels,
    /// A language model's matrix. If it is trained, it is held in panels of `float32` too.
    Blocks(BlockFormat),
    /// Row-major, and used only to look up rows.
    Table,
    /// Any other tensor in row-major order.
    Plain,
    /// A running mean or variance, which changes without a gradient.
    RunningStat,
}

impl Parameter {
    pub fn has_gradient(&self) -> bool {
        self.is_trainable && self.kind != ParameterKind::RunningStat
    }

    /// The format in which it is held, if that is not `float32`.
    pub fn packed_as(&self) -> Option<BlockFormat> {
        match self.kind {
            ParameterKind::Blocks(format) if !self.is_trainable => Some(format),
            _ => None,
        }
    }
}

/// Each use of a stored tensor: its section, the user, and its position among that one's operands.
pub(super) fn uses(graph: &Graph) -> Vec<(usize, ValueId, usize)> {
    let (users, mut found) = (graph.users(), Vec::new());
    for (id, value) in graph.values().iter().enumerate() {
        if !users[id].is_empty() && value.op() != Some(&Op::Reshape) {
            let stored = |(at, &x)| Some((graph.section(x)?, ValueId(id), at));
            found.extend(value.operands().iter().enumerate().filter_map(stored));
        }
    }
    found
}

/// The sections in the order of their first use, which is their order in a checkpoint.
pub(super) fn in_order_of_use(graph: &Graph) -> Vec<usize> {
    let mut seen = HashSet::new();
    uses(graph).into_iter().map(|it| it.0).filter(|&section| seen.insert(section)).collect()
}

/// The constant of each section of weights.
pub(crate) fn constants(model: &Model) -> Vec<&Constant> {
    model.constants.iter().filter(|it| matches!(it.data, Data::Section { .. })).collect()
}

/// A parameter for each section in `order`. All that can be trained are marked as trainable.
pub(super) fn list(graph: &Graph, model: &Model, order: &[usize]) -> Vec<Parameter> {
    let (constants, shared) = (constants(model), graph.shared());
    let affine = scales_and_shifts(graph, &constants, &shared);
    let mut by_section = HashMap::<usize, Vec<(ValueId, usize)>>::new();
    for (section, user, at) in uses(graph) {
        by_section.entry(section).or_default().push((user, at));
    }
    let parameter = |&section: &usize| {
        let (Constant { name, dtype, shape, data }, uses) =
            (constants[section], by_section.get(&section)?);
        let &Data::Section { layout, .. } = data else { unreachable!("it has a section") };
        let bytes = layout.stored_bytes(*dtype, shape).expect("the model has been decoded");
        let roles =
            || uses.iter().map(|&(user, at)| (graph[user].op(), at, graph[user].operands()));
        let is_table = *dtype == DType::Float32
            && roles().all(|(op, at, x)| {
                (op, at) == (Some(&Op::Gather), 0)
                    && matches!(shape[..], [rows, width] if graph[x[0]].shape == [1, rows, width])
            });
        let (kind, (outputs, depth)) = match layout {
            Layout::Panels(axis) => (ParameterKind::Panels, Layout::matrix(axis, shape)?),
            Layout::Blocks(format) => (ParameterKind::Blocks(format), (shape[0], shape[1])),
            Layout::Plain if is_table => (ParameterKind::Table, (shape[0], shape[1])),
            _ if roles().any(|it| matches!(it, (Some(Op::BatchNorm { .. }), 3.., _))) => {
                (ParameterKind::RunningStat, (1, bytes.div_ceil(4)))
            }
            _ => (ParameterKind::Plain, (1, bytes.div_ceil(4))),
        };
        let is_vector = shape.iter().filter(|&&len| len > 1).count() <= 1;
        let is_of_a_layer = uses.iter().any(|&(user, at)| {
            let (x, operator) =
                (graph[user].operands(), &model.nodes[super::node(graph, user)].operator);
            match (graph[user].op().expect("it is computed"), at) {
                (Op::Gather, 0) => !shared[x[1].0] && !has_angles(operator, name),
                (Op::MatMul, _)
                | (Op::Conv { .. } | Op::BatchNorm { .. } | Op::Binary(Binary::Prelu), 1..) => true,
                (Op::Binary(Binary::Add), _) if operator == "ConvTranspose" => true,
                _ => is_vector && !Constant::is_filler_name(name) && affine[user.0],
            }
        });
        let is_weight =
            layout != Layout::Plain || is_of_a_layer || Constant::is_parameter_name(name);
        Some(Parameter {
            section,
            kind,
            outputs,
            depth,
            bytes,
            is_trainable: is_weight && *dtype == DType::Float32,
            decays: kind != ParameterKind::Plain || !is_vector,
            terms: Vec::new(),
        })
    };
    order.iter().filter_map(parameter).collect()
}

/// Whether a table has the cosines or sines of a rotary embedding.
fn has_angles(operator: &str, name: &str) -> bool {
    let own = name.rsplit(['.', '/']).next().unwrap_or(name);
    ["Rotary", "GroupQueryAttention"].iter().any(|it| operator.contains(it))
        || own.split('_').any(|word| word == "cos" || word == "sin")
}

/// Whether each value is the scaling of a normalisation, or the shift that follows that. However a
/// model spells a normalisation, it divides by a root that depends on the example.
fn scales_and_shifts(graph: &Graph, constants: &[&Constant], shared: &[bool]) -> Vec<bool> {
    #[derive(Clone, Copy, PartialEq)]
    enum Stage {
        Other,
        Root,
        InverseRoot,
        Normalised,
        Scaled,
        Shifted,
    }
    let mut stages = Vec::new();
    for (value, &is_shared) in graph.values().iter().zip(shared) {
        let x = value.operands();
        let (has, has_constant) =
            (|stage| x.iter().any(|x| stages[x.0] == stage), x.iter().any(|x| shared[x.0]));
        let is_own = |&x: &ValueId| {
            graph.section(x).is_some_and(|it| !Constant::is_filler_name(&constants[it].name))
        };
        let stage = match value.op() {
            _ if is_shared => Stage::Other,
            Some(Op::Reshape) => stages[x[0].0],
            Some(Op::Unary(Unary::Sqrt)) => Stage::Root,
            Some(Op::Unary(Unary::Reciprocal)) if has(Stage::Root) => Stage::InverseRoot,
            Some(Op::Binary(Binary::Div)) if has(Stage::Root) && has_constant => Stage::InverseRoot,
            Some(Op::Binary(Binary::Div)) if has(Stage::Root) => Stage::Normalised,
            Some(Op::Binary(Binary::Mul)) if has(Stage::InverseRoot) => Stage::Normalised,
            Some(Op::Binary(Binary::Mul)) if has(Stage::Normalised) && x.iter().any(is_own) => {
                Stage::Scaled
            }
            // A group normalisation may have a fixed scale and shift before its own.
            Some(Op::Binary(Binary::Mul | Binary::Add))
                if has(Stage::Normalised) && has_constant =>
            {
                Stage::Normalised
            }
            Some(Op::Binary(Binary::Add)) if has(Stage::Scaled) => Stage::Shifted,
            _ => Stage::Other,
        };
        stages.push(stage);
    }
    stages.into_iter().map(|stage| matches!(stage, Stage::Scaled | Stage::Shifted)).collect()
}
