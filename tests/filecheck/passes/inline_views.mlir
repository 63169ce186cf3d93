// RUN: kcompile-opt %s -p inline-views | filecheck %s

host.func @a_view_becomes_coordinates(%x: !tensor.of<f32[4, 8], cpu>) {
  %transposed = loops.nest (set) : !tensor.of<f32[8, 4], cpu> {
    loops.for %i < 8 {
      loops.for %j < 4 {
        %element = loops.read %x[%j, %i]
        loops.update 0[%i, %j], %element
      }
    }
  }
  %y = loops.nest (set) : !tensor.of<f32[4], cpu> {
    loops.for %k < 4 {
      %element = loops.read %transposed[5, %k]
      %negated = loops.apply neg(%element) : f32
      loops.update 0[%k], %negated
    }
  }
  host.return %y
}
// CHECK-LABEL: @a_view_becomes_coordinates
// CHECK-NEXT: loops.nest (set) : !tensor.of<f32[4], cpu>
// CHECK-NEXT:   loops.for %[[K:.*]] < 4
// CHECK-NEXT:     loops.read %x[%[[K]], 5]

host.func @a_fill_becomes_a_start(%x: !tensor.of<f32[4], cpu>) {
  %ones = loops.nest (set) : !tensor.of<f32[4], cpu> {
    %one = loops.constant 1.0 : f32
    loops.for %i < 4 {
      loops.update 0[%i], %one
    }
  }
  %y = loops.nest (mul from %ones) : !tensor.of<f32[4], cpu> {
    loops.for %k < 4 {
      %factor = loops.read %x[%k]
      loops.update 0[2], %factor
    }
  }
  host.return %y
}
// CHECK-LABEL: @a_fill_becomes_a_start
// CHECK-NEXT: loops.nest (mul from 1.0)

host.func @a_library_gets_strides(%x: !tensor.of<f32[9], cpu>) {
  %odd = loops.nest (set) : !tensor.of<f32[4], cpu> {
    loops.for %i < 4 {
      %element = loops.read %x[2 * %i + 1]
      loops.update 0[%i], %element
    }
  }
  %y = host.call "aten.dot.default"(%odd, %odd) : !tensor.of<f32[], cpu>
  host.return %y
}
// CHECK-LABEL: @a_library_gets_strides
// CHECK-NEXT: host.view %x from 1 : !tensor.of<f32[4], cpu, strides [2]>
// CHECK-NEXT: host.call
