//! Conversions and operators. Those on constants are folded, so that dead branches vanish.

use spirv::{Decoration, GlslStd450Op, Op};

use super::memory::{Location, Place};
use super::{Lowering, VOID, Value};
use crate::Result;
use crate::module::GLSL;
use crate::syntax::{fold, is_comparison};
use crate::types::{INT, Scalar, Type};

/// The instruction for an operator on unsigned integers, on signed ones, and on floats.
fn instructions(operator: &str) -> Option<[Op; 3]> {
    Some(match operator {
        "+" => [Op::IAdd, Op::IAdd, Op::FAdd],
        "-" => [Op::ISub, Op::ISub, Op::FSub],
        "*" => [Op::IMul, Op::IMul, Op::FMul],
        "/" => [Op::UDiv, Op::SDiv, Op::FDiv],
        "%" => [Op::UMod, Op::SRem, Op::FRem],
        "&" => [Op::BitwiseAnd; 3],
        "|" => [Op::BitwiseOr; 3],
        "^" => [Op::BitwiseXor; 3],
        "<<" => [Op::ShiftLeftLogical; 3],
        ">>" => [Op::ShiftRightLogical, Op::ShiftRightArithmetic, Op::ShiftRightArithmetic],
        "==" => [Op::IEqual, Op::IEqual, Op::FOrdEqual],
        "!=" => [Op::INotEqual, Op::INotEqual, Op::FUnordNotEqual],
        "<" => [Op::ULessThan, Op::SLessThan, Op::FOrdLessThan],
        "<=" => [Op::ULessThanEqual, Op::SLessThanEqual, Op::FOrdLessThanEqual],
        ">" => [Op::UGreaterThan, Op::SGreaterThan, Op::FOrdGreaterThan],
        ">=" => [Op::UGreaterThanEqual, Op::SGreaterThanEqual, Op::FOrdGreaterThanEqual],
        _ => return None,
    })
}

/// The type in which two values meet. As in OpenCL, a scalar takes the type of a vector.
pub(super) fn common_type(left: &Type, right: &Type) -> Type {
    match (left, right) {
        (Type::Number(left, 1), Type::Number(right, 1)) => left.common(*right).into(),
        (Type::Number(_, 1), vector) | (vector, _) => vector.clone(),
    }
}

impl Lowering<'_> {
    pub(super) fn real(&mut self, scalar: Scalar, value: f64) -> Value {
        let bits =
            if scalar.bits() == 64 { value.to_bits() } else { (value as f32).to_bits().into() };
        Value::Computed(scalar.into(), self.module.constant(scalar, bits))
    }

    pub(super) fn bit_cast(&mut self, value: Value, ty: Type) -> Result<Value> {
        if self.module.type_id(&value.ty()) == self.module.type_id(&ty) {
            return Ok(Value::Computed(ty, self.id(&value)?));
        }
        self.compute(Op::Bitcast, ty, &[&value])
    }

    pub(super) fn convert(&mut self, value: Value, to: &Type) -> Result<Value> {
        match (value.ty(), to, value) {
            (from, _, value) if from == *to => Ok(value),
            (_, Type::Void, _) => Ok(VOID),
            (_, &Type::Number(to @ Scalar::Float(32..), 1), Value::Constant(_, it)) => {
                Ok(self.real(to, it as f64))
            }
            (_, &Type::Number(to, 1), Value::Constant(_, it)) if !to.is_float() => {
                Ok(Value::Constant(to, to.wrap(it)))
            }
            (_, Type::Matrix(..), Value::Constant(_, 0)) => {
                let ty = self.module.type_id(to);
                Ok(Value::Computed(
                    to.clone(),
                    self.module.declare(Op::ConstantNull, Some(ty), &[]),
                ))
            }
            (Type::Number(_, 1), &Type::Number(scalar, lanes @ 2..), value) => {
                let lane = self.convert(value, &scalar.into())?;
                self.compute(Op::CompositeConstruct, to.clone(), &vec![&lane; lanes as usize])
            }
            (Type::Number(from, lanes), &Type::Number(to, wanted), value) if lanes == wanted => {
                self.convert_lanes(value, [from, to], lanes)
            }
            (Type::Pointer(_), Type::Pointer(ty), value) => match Place::behind(value)? {
                Place { at: Location::Variable { .. }, .. } => {
                    Err("a private pointer can't be cast".into())
                }
                Place { at, .. } => Ok(Place { ty: (**ty).clone(), at }.into_pointer()),
            },
            (from, ..) => Err(format!("{from:?} can't become {to:?}")),
        }
    }

    fn convert_lanes(
        &mut self,
        value: Value,
        [from, to]: [Scalar; 2],
        lanes: u32,
    ) -> Result<Value> {
        let ty = Type::Number(to, lanes);
        let op = match (from, to) {
            (_, Scalar::Bool) => return self.binary("!=", value, Value::Constant(INT, 0)),
            (Scalar::Bool, _) => {
                let one = self.convert(Value::Constant(INT, 1), &ty)?;
                let zero = self.convert(Value::Constant(INT, 0), &ty)?;
                return self.compute(Op::Select, ty, &[&value, &one, &zero]);
            }
            _ if from.is_float() && to.is_float() => Op::FConvert,
            (Scalar::Signed(_), _) if to.is_float() => Op::ConvertSToF,
            _ if to.is_float() => Op::ConvertUToF,
            (_, Scalar::Signed(_)) if from.is_float() => Op::ConvertFToS,
            _ if from.is_float() => Op::ConvertFToU,
            _ if from.bits() == to.bits() => return self.bit_cast(value, ty),
            (Scalar::Signed(_), _) => Op::SConvert,
            _ => Op::UConvert,
        };
        self.compute(op, ty, &[&value])
    }

    /// Forbids the driver to rearrange the instruction, which could change the result's bits.
    fn exactly(&mut self, result: Value) -> Value {
        if let Value::Computed(Type::Number(Scalar::Float(_), _), id) = result {
            self.module.decorate(id, Decoration::NoContraction, &[]);
        }
        result
    }

    pub(super) fn unary(&mut self, operator: &str, operand: Value) -> Result<Value> {
        let (ty, constant) = (operand.ty(), |value| Value::Constant(INT, value));
        match (operator, &ty) {
            ("-", Type::Number(Scalar::Float(_), _)) => self.compute(Op::FNegate, ty, &[&operand]),
            ("-", _) => self.binary("-", constant(0), operand),
            ("~", _) => self.binary("^", operand, constant(-1)),
            (_, Type::Number(Scalar::Bool, _)) if !matches!(operand, Value::Constant(..)) => {
                self.compute(Op::LogicalNot, ty, &[&operand])
            }
            _ => self.binary("==", operand, constant(0)),
        }
    }

    pub(super) fn binary(&mut self, operator: &str, left: Value, right: Value) -> Result<Value> {
        if let (Type::Pointer(_), "+" | "-") = (left.ty(), operator) {
            let Place { ty, at } = Place::behind(left)?;
            let count = if operator == "-" { self.unary("-", right)? } else { right };
            return Ok(Place { at: self.advance(at, count, ty.size())?, ty }.into_pointer());
        }
        let other = if matches!(operator, "<<" | ">>") { INT.into() } else { right.ty() };
        let ty = common_type(&left.ty(), &other);
        let (&Type::Number(scalar, lanes), Some(ops)) = (&ty, instructions(operator)) else {
            return Err(format!("{operator} doesn't apply to {ty:?}"));
        };
        let result = if is_comparison(operator) { Scalar::Bool } else { scalar };
        match (self.convert(left, &ty)?, operator, self.convert(right, &ty)?) {
            (Value::Constant(_, left), _, Value::Constant(_, right)) => {
                let value = fold(operator, left, right)
                    .ok_or_else(|| format!("{left} {operator} {right} is undefined"))?;
                Ok(Value::Constant(result, result.wrap(value)))
            }
            (Value::Constant(_, 0), "+", same)
            | (same, "+" | "-" | "<<" | ">>", Value::Constant(_, 0))
            | (same, "*" | "/", Value::Constant(_, 1)) => Ok(same),
            (left, _, right) => {
                // GPUs divide in software, so a division stays behind its condition.
                self.effects += usize::from(
                    matches!(operator, "/" | "%") && !matches!(right, Value::Constant(..)),
                );
                let op = ops[if scalar.is_float() {
                    2
                } else {
                    matches!(scalar, Scalar::Signed(_)).into()
                }];
                let value = self.compute(op, Type::Number(result, lanes), &[&left, &right])?;
                Ok(self.exactly(value))
            }
        }
    }

    /// `factors[0] * factors[1] + addend`, as one instruction if they are floats.
    pub(super) fn multiply_add(&mut self, factors: [Value; 2], addend: Value) -> Result<Value> {
        let ([left, right], of_addend) = (factors, addend.ty());
        let ty = common_type(&common_type(&left.ty(), &right.ty()), &of_addend);
        if !matches!(ty, Type::Number(Scalar::Float(_), _)) {
            let product = self.binary("*", left, right)?;
            return self.binary("+", addend, product);
        }
        let mut operands = vec![GLSL, GlslStd450Op::Fma as u32];
        for operand in [left, right, addend] {
            let operand = self.convert(operand, &ty)?;
            operands.push(self.id(&operand)?);
        }
        let value = self.compute_from_words(Op::ExtInst, ty, &operands);
        Ok(self.exactly(value))
    }
}
