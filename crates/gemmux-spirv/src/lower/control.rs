//! Statements and calls, as SPIR-V's structured control flow.

use std::mem;

use spirv::{LoopControl, Op};

use super::memory::Place;
use super::{Lowering, VOID, Value};
use crate::Result;
use crate::module::Id;
use crate::preprocessor::Token;
use crate::syntax::{Declaration, Expr, Function, Loop, Statement};
use crate::types::{Scalar, Type};

/// A loop that is still going after this many copies has a mistake in its bounds.
const MAX_UNROLLED: usize = 1024;

/// The state of one inlined call.
pub(super) struct Frame<'a> {
    function: &'a Function,
    pub names: Vec<(Token, Value)>,
    /// The function's exit, and then that of each enclosing loop's body. One has a label once a
    /// branch needs it.
    exits: Vec<Option<Id>>,
    /// The number of enclosing branches and loops that are decided at run time.
    depth: usize,
    result: Value,
    /// Whether the statements that follow are skipped, and if so, whether a branch has ended the block.
    skipping: Option<bool>,
}

impl<'a> Frame<'a> {
    pub fn of(function: &'a Function) -> Self {
        Self {
            function,
            names: Vec::new(),
            exits: Vec::new(),
            depth: 0,
            result: VOID,
            skipping: None,
        }
    }
}

impl Lowering<'_> {
    /// Returns the code of `work` instead of emitting it.
    pub(super) fn aside<T>(
        &mut self,
        work: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<(Vec<u32>, T)> {
        let before = mem::take(&mut self.module.code);
        let outcome = work(self)?;
        Ok((mem::replace(&mut self.module.code, before), outcome))
    }

    /// Goes on at `next`, unless a jump has ended the block, and starts the block `label`.
    fn end_block(&mut self, next: Id, label: Id) {
        if self.frame.skipping.take() != Some(true) {
            self.module.emit(Op::Branch, &[next]);
        }
        self.module.emit(Op::Label, &[label]);
    }

    /// Emits `arm(0)` for a true condition, and `arm(1)` for a false one.
    pub(super) fn branch(
        &mut self,
        condition: &Value,
        mut arm: impl FnMut(&mut Self, usize) -> Result<()>,
    ) -> Result<()> {
        let ([then, otherwise, merge], condition) =
            ([(); 3].map(|()| self.module.new_id()), self.id(condition)?);
        self.module.emit(Op::SelectionMerge, &[merge, 0]);
        self.module.emit(Op::BranchConditional, &[condition, then, otherwise]);
        self.module.emit(Op::Label, &[then]);
        self.frame.depth += 1;
        for (index, next) in [otherwise, merge].into_iter().enumerate() {
            arm(self, index)?;
            self.end_block(merge, next);
        }
        self.frame.depth -= 1;
        Ok(())
    }

    /// Emits statements that a jump may leave early. SPIR-V allows that out of a `switch`.
    fn with_exit(&mut self, body: &[Statement]) -> Result<()> {
        self.frame.exits.push(None);
        let (code, ()) = self.aside(|it| it.block(body))?;
        let Some(exit) = self.frame.exits.pop().flatten() else {
            self.frame.skipping = None;
            self.module.code.extend(code);
            return Ok(());
        };
        let (selector, start) = (self.module.word(0), self.module.new_id());
        self.module.emit(Op::SelectionMerge, &[exit, 0]);
        self.module.emit(Op::Switch, &[selector, start]);
        self.module.emit(Op::Label, &[start]);
        self.module.code.extend(code);
        self.end_block(exit, exit);
        Ok(())
    }

    /// Jumps to the innermost exit.
    fn jump(&mut self) -> Result<()> {
        let exit = self.frame.exits.last_mut().ok_or("there is nothing to leave")?;
        let label = *exit.get_or_insert_with(|| self.module.new_id());
        self.module.emit(Op::Branch, &[label]);
        self.frame.skipping = Some(true);
        Ok(())
    }

    pub(super) fn function_body(&mut self) -> Result<Value> {
        self.with_exit(&self.frame.function.body)?;
        self.read(self.frame.result.clone())
    }

    pub(super) fn call(&mut self, name: &str, arguments: &[Expr]) -> Result<Value> {
        let function = self.unit.functions.get(name).ok_or("the function is unknown")?;
        if arguments.len() != function.parameters.len() {
            return Err(format!("there must be {} arguments", function.parameters.len()));
        }
        let pairs = || arguments.iter().zip(&function.parameters);
        let values =
            pairs().map(|(it, (_, ty))| self.value_as(it, ty)).collect::<Result<Vec<_>>>()?;
        let caller = mem::replace(&mut self.frame, Frame::of(function));
        for (value, (name, ty)) in values.into_iter().zip(&function.parameters) {
            self.bind(name, ty, Some(value))?;
        }
        let result = self.function_body();
        self.frame = caller;
        result
    }

    fn bind(&mut self, name: &Token, ty: &Type, value: Option<Value>) -> Result<()> {
        let needs_variable =
            self.frame.function.mutated.contains(name) || matches!(ty, Type::Array(..));
        let bound = match value {
            Some(value) if !needs_variable || matches!(value, Value::Pointer(_)) => value,
            value => {
                let place = self.new_variable(ty.clone());
                value.map_or(Ok(()), |value| self.write(&place, value))?;
                Value::Stored(place.into())
            }
        };
        self.frame.names.push((name.clone(), bound));
        Ok(())
    }

    fn block(&mut self, statements: &[Statement]) -> Result<()> {
        let outer = self.frame.names.len();
        for statement in statements {
            if self.frame.skipping.is_none() {
                self.statement(statement)?;
            }
        }
        self.frame.names.truncate(outer);
        Ok(())
    }

    fn condition(&mut self, expr: &Expr) -> Result<Value> {
        self.value_as(expr, &Scalar::Bool.into())
    }

    fn statement(&mut self, statement: &Statement) -> Result<()> {
        match statement {
            Statement::Declare(all) => {
                all.iter().try_for_each(|Declaration { name, ty, value }| {
                    let value = value.as_ref().map(|it| self.value_as(it, ty)).transpose()?;
                    self.bind(name, ty, value)
                })
            }
            Statement::Evaluate(expr) => self.evaluate(expr).map(drop),
            Statement::Block(statements) => self.block(statements),
            Statement::If(condition, arms) => match self.condition(condition)? {
                Value::Constant(_, truth) => self.statement(&arms[usize::from(truth == 0)]),
                condition => self.branch(&condition, |it, arm| it.statement(&arms[arm])),
            },
            Statement::Loop(it) => {
                let outer = self.frame.names.len();
                if it.unroll == Some(0) {
                    self.unrolled_loop(it)?
                } else {
                    self.rolled_loop(it)?
                }
                self.frame.names.truncate(outer);
                Ok(())
            }
            Statement::Return(value) => self.return_from_call(value.as_ref()),
            Statement::Continue => self.jump(),
        }
    }

    fn return_from_call(&mut self, value: Option<&Expr>) -> Result<()> {
        let ty = &self.frame.function.result;
        let value = value.map_or(Ok(VOID), |it| self.value_as(it, ty))?;
        match self.frame.exits[..] {
            // The only return needs no jump, and its value may be a constant.
            [None] if self.frame.depth == 0 => {
                (self.frame.result, self.frame.skipping) = (value, Some(false));
                Ok(())
            }
            [_] if *ty == Type::Void => self.jump(),
            [_] => {
                let place: Place = match self.frame.result.clone() {
                    Value::Stored(place) => *place,
                    _ => self.new_variable(ty.clone()),
                };
                self.write(&place, value)?;
                self.frame.result = Value::Stored(place.into());
                self.jump()
            }
            _ => Err("a loop can't return".into()),
        }
    }

    fn unrolled_loop(&mut self, Loop { start, condition, step, body, .. }: &Loop) -> Result<()> {
        let step = if let Some(Expr::Cast(_, step)) = step { Some(&**step) } else { step.as_ref() };
        let (Statement::Declare(start), Some(Expr::Assign(operator, step))) = (start, step) else {
            return Err("an unrolled loop needs a counter and a step".into());
        };
        let [Declaration { name, ty, value: Some(first) }] = &start[..] else {
            return Err("an unrolled loop needs one counter".into());
        };
        let mut counter = self.value_as(first, ty)?;
        for _ in 0..MAX_UNROLLED {
            self.frame.names.push((name.clone(), counter.clone()));
            match self.condition(condition)? {
                Value::Constant(_, 0) => return Ok(()),
                Value::Constant(..) => self.with_exit(std::slice::from_ref(body))?,
                _ => break,
            }
            counter = self.apply(operator, counter, &step[1])?;
            self.frame.names.pop();
        }
        Err("an unrolled loop needs constant bounds".into())
    }

    fn rolled_loop(&mut self, Loop { unroll, start, condition, step, body }: &Loop) -> Result<()> {
        self.statement(start)?;
        let [header, first, inside, next, merge] = [(); 5].map(|()| self.module.new_id());
        let control = match *unroll {
            None => vec![LoopControl::NONE.bits()],
            Some(1) => vec![LoopControl::DONT_UNROLL.bits()],
            Some(count) => vec![LoopControl::PARTIAL_COUNT.bits(), count],
        };
        self.end_block(header, header);
        self.module.emit(Op::LoopMerge, &[&[merge, next], &control[..]].concat());
        self.end_block(first, first);
        let test = |it: &mut Self, target| {
            let truth = it.condition(condition)?;
            it.id(&truth)
                .map(|truth| it.module.emit(Op::BranchConditional, &[truth, target, merge]))
        };
        if step.is_some() {
            test(self, inside)?;
            self.module.emit(Op::Label, &[inside]);
        }
        self.with_exit(std::slice::from_ref(body))?;
        self.end_block(next, next);
        match step {
            Some(step) => self.evaluate(step).map(|_| self.module.emit(Op::Branch, &[header]))?,
            None => test(self, header)?,
        }
        self.module.emit(Op::Label, &[merge]);
        Ok(())
    }
}
