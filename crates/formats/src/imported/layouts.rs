//! Choosing which weights to pack in panels: those that a GEMM kernel can stream.

use std::collections::HashMap;
use std::rc::Rc;

use cloister_graph::{Attribute, DType, Layout, Node};

use super::ImportedModel;

/// How many transpositions and casts may lie between a weight and the product that uses it.
const MAX_HOPS: usize = 3;

struct Uses<'a> {
    imported: &'a ImportedModel,
    /// Each value's users, with its position among their inputs. An output has `None`.
    users: HashMap<&'a str, Vec<Option<(&'a Node, usize)>>>,
    /// For each input that a node passes on to a subgraph: the uses there, and its name there.
    passed: HashMap<(*const Node, usize), (Rc<Uses<'a>>, &'a str)>,
}

/// A weight, or the result of transposing or casting one.
#[derive(Clone, Copy)]
struct Operand {
    dtype: DType,
    rank: usize,
    hops: usize,
}

/// Returns a layout for each input of each node, in order.
pub(super) fn choose(imported: &ImportedModel) -> Vec<Layout> {
    let inputs = || {
        let nodes = imported.model.nodes.iter();
        nodes
            .flat_map(|node| node.inputs.iter().enumerate().map(move |(at, name)| (node, at, name)))
    };
    let outputs = imported.model.outputs.iter().map(|port| &port.name);
    let uses = Uses::of(imported, &imported.model.nodes, outputs);
    let layout = |(node, position, name)| {
        let weight = imported.weights.get::<String>(name)?;
        if let Some(format) = weight.block_format() {
            return Some(Layout::Blocks(format));
        }
        let operand = Operand { dtype: weight.dtype, rank: weight.shape.len(), hops: 0 };
        uses.axis(node, position, operand).map(Layout::Panels)
    };
    inputs().map(|input| layout(input).unwrap_or(Layout::Plain)).collect()
}

impl<'a> Uses<'a> {
    fn of(
        imported: &'a ImportedModel,
        nodes: &'a [Node],
        outputs: impl Iterator<Item = &'a String>,
    ) -> Self {
        let mut uses = Self { imported, users: HashMap::new(), passed: HashMap::new() };
        for node in nodes {
            for (position, name) in node.inputs.iter().enumerate() {
                uses.users.entry(name).or_default().push(Some((node, position)));
            }
            for attribute in node.attributes.values() {
                let Attribute::Branch(branch) = attribute else { continue };
                let inner = Rc::new(Self::of(imported, &branch.nodes, branch.outputs.iter()));
                for (name, &position) in &branch.inputs {
                    uses.passed.insert((node, position), (inner.clone(), name));
                }
            }
        }
        outputs.for_each(|name| uses.users.entry(name).or_default().push(None));
        uses
    }

    /// The axis of the panels that `node` can take `operand` in.
    fn axis(&self, node: &Node, position: usize, operand: Operand) -> Option<usize> {
        use DType::*;
        let Operand { dtype, rank, .. } = operand;
        let (is_float, is_8_bit) =
            (matches!(dtype, Float32 | Float16 | Bfloat16), matches!(dtype, Uint8 | Int8));
        let is_set = |name| node.int(name).unwrap_or(0) != 0;
        let widened = || self.axis_of_users(node, Operand { dtype: Float32, ..operand });
        match (&node.operator[..], position, rank) {
            ("Conv" | "com.microsoft:FusedConv", 1, 3..=5) if is_float => Some(0),
            ("ConvTranspose", 1, 3..=5) if is_float && node.int("group").unwrap_or(1) == 1 => {
                Some(1)
            }
            ("Gemm" | "com.microsoft:FusedGemm" | "com.microsoft:FusedMatMul", 1, 2)
                if is_float =>
            {
                Some(usize::from(!is_set("transB")))
            }
            ("MatMul" | "com.microsoft:Attention", 1, 2) if is_float => Some(1),
            ("LSTM" | "GRU" | "RNN", 1 | 2, 3)
                if (dtype == Float32 || (is_float && position == 1))
                    && operand.hops == 0
                    && !super::recurrent::is_bidirectional(node) =>
            {
                Some(2)
            }
            ("ConvInteger", 1, 3..=5) | ("QLinearConv", 3, 3..=5) if is_8_bit => Some(0),
            ("MatMulInteger", 1, 2) if is_8_bit && !self.is_list(node, 2) => Some(1),
            ("com.microsoft:MatMulIntegerToFloat", 1, 2) if is_8_bit && !self.is_list(node, 4) => {
                Some(1)
            }
            ("com.microsoft:DynamicQuantizeMatMul" | "com.microsoft:QAttention", 1, 2)
                if is_8_bit =>
            {
                Some(1)
            }
            ("QLinearMatMul", 3, 2) if is_8_bit => Some(1),
            ("com.microsoft:QGemm", 3, 2) if is_8_bit => Some(usize::from(!is_set("transB"))),
            ("If" | "Loop" | "Scan", ..) if is_float => {
                let (inner, name) = self.passed.get(&(node, position))?;
                inner.agreed_axis(name, operand)
            }
            ("Transpose", 0, 2) => match node.attributes.get("perm") {
                Some(Attribute::Ints(order)) if order != &[1, 0] => None,
                _ => self.axis_of_users(node, operand).map(|axis| 1 - axis),
            },
            ("Cast", 0, _) if is_float && dtype != Float32 && node.int("to") == Some(1) => {
                widened()
            }
            ("DequantizeLinear", 0, _)
                if is_8_bit && !is_set("block_size") && !is_set("output_dtype") =>
            {
                let own = node.int("axis").unwrap_or(1).rem_euclid(rank.max(1) as i64) as usize;
                let is_single = [1, 2].iter().all(|&at| self.is_single(node, at));
                widened().filter(|&axis| is_single || (axis == own && (axis == 0 || rank == 2)))
            }
            _ => None,
        }
    }

    /// The axis that all users of `node`'s result agree on.
    fn axis_of_users(&self, node: &Node, operand: Operand) -> Option<usize> {
        let result = node.outputs.first().filter(|_| operand.hops < MAX_HOPS)?;
        self.agreed_axis(result, Operand { hops: operand.hops + 1, ..operand })
    }

    fn agreed_axis(&self, name: &str, operand: Operand) -> Option<usize> {
        let users = self.users.get(name)?;
        let mut axes =
            users.iter().map(|user| user.and_then(|(node, at)| self.axis(node, at, operand)));
        let first = axes.next()?;
        first.filter(|_| axes.all(|axis| axis == first))
    }

    fn is_list(&self, node: &Node, position: usize) -> bool {
        let weight = node.inputs.get(position).and_then(|name| self.imported.weights.get(name));
        weight.is_some_and(|weight| weight.byte_len() != weight.dtype.size())
    }

    fn is_single(&self, node: &Node, position: usize) -> bool {
        let name = node.inputs.get(position).filter(|name| !name.is_empty());
        name.is_none_or(|name| {
            self.imported.weights.contains_key(name) && !self.is_list(node, position)
        })
    }
}
