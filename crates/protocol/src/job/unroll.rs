//! Unrolls a module's small innermost loops, which makes the check for the deadline cheap.
//!
//! Wasmtime checks at the head of each loop. The check may call the host, so the loop's variables go
//! through the stack in each iteration, and a tight loop takes up to three times as long.
//!
//! ```text
//! loop BODY end   ─▶   block loop  (block BODY br 2 end) × COPIES  br 0  end end
//! ```
//!
//! A branch to the loop's head now leads to the next copy, and the end of any copy leaves the loop.
//! The sandbox does not depend on this: Wasmtime validates and compiles what comes out.

use wasm_encoder::{CodeSection, Encode, Instruction, Module, RawSection};
use wasmparser::{BlockType, FunctionBody, Operator, Parser, Payload, Result};

/// The largest size of an unrolled loop.
const LOOP_BYTES: usize = 1024;
const MAX_COPIES: usize = 16;
/// How much a function may grow. A module may grow by twice this plus its own size.
const GROWTH_BYTES: usize = 64 << 10;

/// An innermost loop, as far as it has been read.
#[derive(Default)]
struct Candidate {
    /// The offset of the `loop` instruction in the module.
    start: usize,
    /// The instructions so far. Branches out of the loop are adjusted for the two added blocks.
    body: Vec<u8>,
    /// The number of blocks that are open inside the loop.
    depth: u32,
}

/// Returns `wasm` with its small innermost loops unrolled. If `wasm` is valid, the result behaves
/// the same.
pub fn unrolled(wasm: &[u8]) -> Result<Vec<u8>> {
    let (mut module, mut code, mut to_come) = (Module::new(), CodeSection::new(), 0);
    let mut room = wasm.len() + 2 * GROWTH_BYTES;
    for payload in Parser::new(0).parse_all(wasm) {
        match payload? {
            Payload::CodeSectionStart { count: count @ 1.., .. } => to_come = count,
            Payload::CodeSectionEntry(body) => {
                let new = function(wasm, &body, room.min(GROWTH_BYTES))?;
                room = (room + body.as_bytes().len()).saturating_sub(new.len());
                if code.raw(&new).len() == to_come {
                    module.section(&code);
                }
            }
            other => {
                if let Some((id, range)) = other.as_section() {
                    module.section(&RawSection { id, data: &wasm[range] });
                }
            }
        }
    }
    Ok(module.finish())
}

fn function(wasm: &[u8], body: &FunctionBody, room: usize) -> Result<Vec<u8>> {
    let (whole, mut operators) = (body.range(), body.get_operators_reader()?);
    let (mut new, mut copied, mut candidate) = (Vec::new(), whole.start, None::<Candidate>);
    while !operators.eof() {
        let (operator, start) = operators.read_with_offset()?;
        let bytes = start..operators.original_position();
        match (&operator, candidate.take()) {
            (Operator::Loop { blockty: BlockType::Empty }, _) => {
                candidate = Some(Candidate { start: bytes.start, ..Candidate::default() });
            }
            (Operator::End, Some(found)) if found.depth == 0 => {
                let copies = MAX_COPIES.min(LOOP_BYTES / found.body.len().max(1));
                if copies > 1 && new.len() + LOOP_BYTES <= copied - whole.start + room {
                    new.extend(&wasm[copied..found.start]);
                    found.write(copies, &mut new);
                    copied = bytes.end;
                }
            }
            (_, Some(found)) => candidate = found.with(&operator, &wasm[bytes]),
            (_, None) => {}
        }
    }
    new.extend(&wasm[copied..whole.end]);
    Ok(new)
}

impl Candidate {
    /// Appends an instruction. Returns `None` if the loop cannot be unrolled.
    fn with(mut self, operator: &Operator, bytes: &[u8]) -> Option<Self> {
        let depth = self.depth;
        let label = |old: u32| if old > depth { old.saturating_add(2) } else { old };
        match operator {
            Operator::Br { relative_depth } => {
                Instruction::Br(label(*relative_depth)).encode(&mut self.body);
            }
            Operator::BrIf { relative_depth } => {
                Instruction::BrIf(label(*relative_depth)).encode(&mut self.body);
            }
            Operator::Block { .. } | Operator::If { .. } | Operator::End => {
                self.depth = if matches!(operator, Operator::End) { depth - 1 } else { depth + 1 };
                self.body.extend(bytes);
            }
            Operator::Else | Operator::Return | Operator::Unreachable => self.body.extend(bytes),
            // Give up on all other control instructions, which are slow anyway, and on any other
            // opcode that may name a label.
            _ if matches!(bytes[0], 0x02..=0x19 | 0x1f | 0xd5..=0xfb) => return None,
            _ => self.body.extend(bytes),
        }
        Some(self)
    }

    fn write(&self, copies: usize, out: &mut Vec<u8>) {
        use Instruction::{Block, Br, End, Loop};
        let empty = wasm_encoder::BlockType::Empty;
        let write =
            |out: &mut Vec<u8>, all: &[Instruction]| all.iter().for_each(|it| it.encode(out));
        write(out, &[Block(empty), Loop(empty)]);
        for _ in 0..copies {
            write(out, &[Block(empty)]);
            out.extend(&self.body);
            write(out, &[Br(2), End]);
        }
        write(out, &[Br(0), End, End]);
    }
}
