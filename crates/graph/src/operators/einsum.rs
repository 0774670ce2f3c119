//! Einstein summation, as one stack of matrix products for each further input.

use super::Call;
use crate::builder::Built;
use crate::error::{Problem, ensure};
use crate::{MAX_RANK, Reduce, ValueId};

/// A tensor and a label for each of its axes. The axes of an ellipsis count down to zero.
type Term = (ValueId, Vec<u8>);

fn labels(text: &str, dots: usize) -> Result<Vec<u8>, Problem> {
    let (before, after) = text.split_once("...").unwrap_or((text, ""));
    let dots = if text.contains("...") { dots as u8 } else { 0 };
    let labels: Vec<u8> = before.bytes().chain((0..dots).rev()).chain(after.bytes()).collect();
    ensure!(
        labels.len() <= MAX_RANK
            && before.bytes().chain(after.bytes()).all(|label| label.is_ascii_alphabetic())
            && (0..labels.len()).all(|at| !labels[..at].contains(&labels[at])),
        "the term {text:?} is not supported"
    );
    Ok(labels)
}

pub(super) fn einsum(c: &mut Call) -> Built {
    let equation = c.text("equation")?.ok_or("its equation is missing")?.replace(' ', "");
    let (left, right) =
        equation.split_once("->").map_or((&equation[..], None), |(l, r)| (l, Some(r)));
    let inputs = c.all_inputs()?;
    ensure!(
        inputs.len() <= 32 && left.split(',').count() == inputs.len(),
        "its equation does not fit its inputs"
    );
    let mut terms: Vec<Term> = Vec::new();
    for (text, x) in left.split(',').zip(inputs) {
        let own = labels(text, (c.rank(x) + 3).saturating_sub(text.len()))?;
        ensure!(own.len() == c.rank(x), "the term {text:?} does not fit {:?}", c.shape(x));
        terms.push((x, own));
    }
    let mut all: Vec<u8> = terms.iter().flat_map(|term| term.1.clone()).collect();
    all.sort_unstable();
    let dots = all.iter().rfind(|label| !label.is_ascii_alphabetic()).map_or(0, |last| last + 1);
    let once =
        all.chunk_by(u8::eq).filter(|run| run.len() == 1 && run[0] >= dots).map(|run| run[0]);
    let wanted = right.map_or_else(
        || Ok((0..dots).rev().chain(once).collect()),
        |text| labels(text, dots.into()),
    )?;
    ensure!(wanted.iter().all(|label| all.contains(label)), "its result has an unknown label");

    let mut product = terms.remove(0);
    while !terms.is_empty() {
        let next = terms.remove(0);
        let needed: Vec<u8> =
            terms.iter().flat_map(|term| &term.1).chain(&wanted).copied().collect();
        product = contract(c, [product, next], &needed)?;
    }
    arrange(c, &product, &wanted)
}

/// The axes of `term` in the order of `wanted`, with all others summed away.
fn arrange(c: &mut Call, (x, own): &Term, wanted: &[u8]) -> Built {
    let kept = wanted.iter().filter_map(|label| own.iter().position(|own| own == label));
    let summed: Vec<usize> = (0..own.len()).filter(|&axis| !wanted.contains(&own[axis])).collect();
    let x = if summed.is_empty() { *x } else { c.reduce(Reduce::Sum, *x, &summed)? };
    let x = c.transpose(x, &kept.chain(summed).collect::<Vec<_>>())?;
    let shape = c.shape(x);
    c.reshape(x, &shape[..wanted.len()])
}

fn contract(c: &mut Call, [a, b]: [Term; 2], needed: &[u8]) -> Result<Term, Problem> {
    let pick = |own: &Term, other: &Term, shared: bool, kept: bool| -> Vec<u8> {
        let fits =
            |label: &&u8| other.1.contains(label) == shared && needed.contains(label) == kept;
        own.1.iter().filter(fits).copied().collect()
    };
    let (batch, depth) = (pick(&a, &b, true, true), pick(&a, &b, true, false));
    let (rows, columns) = (pick(&a, &b, false, true), pick(&b, &a, false, true));
    let mut stack = |term: &Term, first: &[u8], second: &[u8]| {
        let x = arrange(c, term, &[&batch, first, second].concat())?;
        let shape = c.shape(x);
        let (outer, (first, second)) =
            (&shape[..batch.len()], shape[batch.len()..].split_at(first.len()));
        let x =
            c.reshape(x, &[outer, &[first.iter().product(), second.iter().product()]].concat())?;
        Ok::<_, Problem>((x, first.to_vec(), second.to_vec()))
    };
    let ((left, heights, _), (right, _, widths)) =
        (stack(&a, &rows, &depth)?, stack(&b, &depth, &columns)?);
    let product = c.matmul(left, right)?;
    let shape = [&c.shape(product)[..batch.len()], &heights, &widths].concat();
    Ok((c.reshape(product, &shape)?, [batch, rows, columns].concat()))
}
