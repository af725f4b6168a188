//! A SPIR-V module under construction, in the sections that the specification orders.

use std::collections::HashMap;

use spirv::{
    AddressingModel, Capability, Decoration, ExecutionMode, ExecutionModel, FPEncoding,
    MemoryModel, Op, Scope, StorageClass,
};

use crate::types::{Scalar, Type, UINT, ULONG};
use crate::{FloatControl, Options};

pub(crate) type Id = u32;

/// The id of the instructions of GLSL.std.450.
pub(crate) const GLSL: Id = 1;

const VERSION_1_6: u32 = 0x0001_0600;

/// The back end requires these of every device.
const CAPABILITIES: [Capability; 9] = [
    Capability::Shader,
    Capability::Int8,
    Capability::Int16,
    Capability::Int64,
    Capability::GroupNonUniform,
    Capability::StorageBuffer8BitAccess,
    Capability::StorageBuffer16BitAccess,
    Capability::PhysicalStorageBufferAddresses,
    Capability::VulkanMemoryModel,
];

#[derive(Default)]
pub(crate) struct Module {
    ids: u32,
    capabilities: Vec<Capability>,
    decorations: Vec<u32>,
    /// The types, the constants, and the variables outside the function.
    declarations: Vec<u32>,
    declared: HashMap<Vec<u32>, Id>,
    type_ids: HashMap<Type, Id>,
    interface: Vec<Id>,
    locals: Vec<u32>,
    /// The body of the one function.
    pub code: Vec<u32>,
}

fn push(section: &mut Vec<u32>, opcode: u32, operands: &[u32]) {
    section.push((operands.len() as u32 + 1) << 16 | opcode);
    section.extend(operands);
}

/// A string has four bytes in each word, and ends with a zero byte.
fn string(text: &str) -> Vec<u32> {
    let mut words = vec![0; text.len() / 4 + 1];
    text.bytes()
        .enumerate()
        .for_each(|(at, byte)| words[at / 4] |= u32::from(byte) << (at % 4 * 8));
    words
}

impl Module {
    pub fn new_id(&mut self) -> Id {
        self.ids += 1;
        GLSL + self.ids
    }

    pub fn emit(&mut self, op: Op, operands: &[u32]) {
        push(&mut self.code, op as u32, operands);
    }

    /// Emits an instruction that has a result.
    pub fn compute(&mut self, op: Op, ty: Id, operands: &[u32]) -> Id {
        let id = self.new_id();
        self.emit(op, &[&[ty, id], operands].concat());
        id
    }

    pub fn decorate(&mut self, id: Id, decoration: Decoration, operands: &[u32]) {
        push(
            &mut self.decorations,
            Op::Decorate as u32,
            &[&[id, decoration as u32], operands].concat(),
        );
    }

    /// Declares a type, or with `ty` a constant, unless that has been done.
    pub fn declare(&mut self, op: Op, ty: Option<Id>, operands: &[u32]) -> Id {
        let key = [&[op as u32], ty.as_slice(), operands].concat();
        if let Some(&id) = self.declared.get(&key) {
            return id;
        }
        let id = self.new_id();
        push(&mut self.declarations, op as u32, &[ty.as_slice(), &[id], operands].concat());
        *self.declared.entry(key).or_insert(id)
    }

    fn scalar_id(&mut self, scalar: Scalar) -> Id {
        let (op, operands, capability) = match scalar {
            Scalar::Bool => (Op::TypeBool, vec![], None),
            Scalar::Signed(bits) => (Op::TypeInt, vec![bits, 1], None),
            Scalar::Unsigned(bits) => (Op::TypeInt, vec![bits, 0], None),
            Scalar::Float(16) => (Op::TypeFloat, vec![16], Some(Capability::Float16)),
            Scalar::Float(64) => (Op::TypeFloat, vec![64], Some(Capability::Float64)),
            Scalar::Float(bits) => (Op::TypeFloat, vec![bits], None),
            Scalar::Bfloat => {
                self.capabilities.push(Capability::BFloat16CooperativeMatrixKHR);
                let operands = vec![16, FPEncoding::BFloat16KHR as u32];
                (Op::TypeFloat, operands, Some(Capability::BFloat16TypeKHR))
            }
        };
        self.capabilities.extend(capability);
        self.declare(op, None, &operands)
    }

    /// Outside matrices every integer is unsigned, and the instructions say which have a sign.
    pub fn type_id(&mut self, ty: &Type) -> Id {
        if let Some(&id) = self.type_ids.get(ty) {
            return id;
        }
        let id = match *ty {
            Type::Void => self.declare(Op::TypeVoid, None, &[]),
            Type::Pointer(_) => self.scalar_id(ULONG),
            Type::Number(Scalar::Signed(bits), 1) => self.scalar_id(Scalar::Unsigned(bits)),
            Type::Number(scalar, 1) => self.scalar_id(scalar),
            Type::Number(scalar, lanes) => {
                let lane = self.type_id(&scalar.into());
                self.declare(Op::TypeVector, None, &[lane, lanes])
            }
            Type::Array(ref element, len) => {
                let operands = [self.type_id(element), self.word(len as u32)];
                self.declare(Op::TypeArray, None, &operands)
            }
            Type::Struct(ref members) => {
                let members = Vec::from_iter(members.iter().map(|it| self.type_id(&it.1)));
                self.declare(Op::TypeStruct, None, &members)
            }
            Type::Matrix(scalar, [rows, cols, purpose]) => {
                self.capabilities.push(Capability::CooperativeMatrixKHR);
                let sizes = [Scope::Subgroup as u32, rows, cols, purpose].map(|it| self.word(it));
                let operands = [&[self.scalar_id(scalar)], &sizes[..]].concat();
                self.declare(Op::TypeCooperativeMatrixKHR, None, &operands)
            }
        };
        *self.type_ids.entry(ty.clone()).or_insert(id)
    }

    pub fn pointer_id(&mut self, class: StorageClass, pointee: Id) -> Id {
        self.declare(Op::TypePointer, None, &[class as u32, pointee])
    }

    /// The constant with the low bits of `bits`.
    pub fn constant(&mut self, scalar: Scalar, bits: u64) -> Id {
        let ty = Some(self.type_id(&scalar.into()));
        match scalar.bits() {
            1 => {
                self.declare(if bits == 0 { Op::ConstantFalse } else { Op::ConstantTrue }, ty, &[])
            }
            64 => self.declare(Op::Constant, ty, &[bits as u32, (bits >> 32) as u32]),
            width => self.declare(Op::Constant, ty, &[bits as u32 & u32::MAX >> (32 - width)]),
        }
    }

    pub fn word(&mut self, value: u32) -> Id {
        self.constant(UINT, value.into())
    }

    pub fn variable(&mut self, class: StorageClass, ty: Id, value: Option<Id>) -> Id {
        let (pointer, id) = (self.pointer_id(class, ty), self.new_id());
        let is_local = class == StorageClass::Function;
        self.interface.extend((!is_local).then_some(id));
        let section = if is_local { &mut self.locals } else { &mut self.declarations };
        push(
            section,
            Op::Variable as u32,
            &[&[pointer, id, class as u32], value.as_slice()].concat(),
        );
        id
    }

    /// The block at binding 0 of set 0, whose one member is an array of `len` vectors of 16 bytes.
    pub fn uniform_buffer(&mut self, len: usize) -> Id {
        let (vector, len) = (self.type_id(&Type::Number(UINT, 4)), self.word(len as u32));
        // Types with a layout must not be shared with other variables.
        let [array, block] = [self.new_id(), self.new_id()];
        push(&mut self.declarations, Op::TypeArray as u32, &[array, vector, len]);
        push(&mut self.declarations, Op::TypeStruct as u32, &[block, array]);
        self.decorate(array, Decoration::ArrayStride, &[16]);
        self.decorate(block, Decoration::Block, &[]);
        push(
            &mut self.decorations,
            Op::MemberDecorate as u32,
            &[block, 0, Decoration::Offset as u32, 0],
        );
        let variable = self.variable(StorageClass::Uniform, block, None);
        self.decorate(variable, Decoration::DescriptorSet, &[0]);
        self.decorate(variable, Decoration::Binding, &[0]);
        variable
    }

    pub fn finish(mut self, options: &Options) -> Vec<u32> {
        let void = self.type_id(&Type::Void);
        let signature = self.declare(Op::TypeFunction, None, &[void]);
        let [function, start] = [self.new_id(), self.new_id()];
        let mut modes =
            vec![vec![function, ExecutionMode::LocalSize as u32, options.threads, 1, 1]];
        for &(control, bits) in &options.float_controls {
            let (capability, mode) = match control {
                FloatControl::KeepsSubnormals => {
                    (Capability::DenormPreserve, ExecutionMode::DenormPreserve)
                }
                FloatControl::KeepsSpecialValues => {
                    (Capability::SignedZeroInfNanPreserve, ExecutionMode::SignedZeroInfNanPreserve)
                }
                FloatControl::RoundsToNearest => {
                    (Capability::RoundingModeRTE, ExecutionMode::RoundingModeRTE)
                }
            };
            self.capabilities.push(capability);
            modes.push(vec![function, mode as u32, bits]);
        }
        self.capabilities.extend(CAPABILITIES);
        self.capabilities.sort_unstable();
        self.capabilities.dedup();

        let mut words = vec![spirv::MAGIC_NUMBER, VERSION_1_6, 0, self.new_id(), 0];
        let mut add = |op: Op, operands: &[u32]| push(&mut words, op as u32, operands);
        self.capabilities.iter().for_each(|&it| add(Op::Capability, &[it as u32]));
        for (capability, extension) in [
            (Capability::CooperativeMatrixKHR, "SPV_KHR_cooperative_matrix"),
            (Capability::BFloat16TypeKHR, "SPV_KHR_bfloat16"),
        ] {
            if self.capabilities.contains(&capability) {
                add(Op::Extension, &string(extension));
            }
        }
        add(Op::ExtInstImport, &[vec![GLSL], string("GLSL.std.450")].concat());
        add(
            Op::MemoryModel,
            &[AddressingModel::PhysicalStorageBuffer64 as u32, MemoryModel::Vulkan as u32],
        );
        let entry =
            [vec![ExecutionModel::GLCompute as u32, function], string("entry"), self.interface];
        add(Op::EntryPoint, &entry.concat());
        modes.iter().for_each(|mode| add(Op::ExecutionMode, mode));
        words.extend([self.decorations, self.declarations].concat());
        push(&mut words, Op::Function as u32, &[void, function, 0, signature]);
        push(&mut words, Op::Label as u32, &[start]);
        words.extend([self.locals, self.code].concat());
        push(&mut words, Op::Return as u32, &[]);
        push(&mut words, Op::FunctionEnd as u32, &[]);
        words
    }
}
